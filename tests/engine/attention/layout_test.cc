// Every layout of the pool: head dims, cache dtypes and page sizes.
#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

// Appends, decodes, extends, copies a page and reads, so that each operation meets the layout.
void run_every_operation(Scheduler& s) {
  s.fill(1, 509);
  s.fill(2, 69);
  s.step({{1, 509}, {2, 69}, {3, 0}});
  s.fork(2, {4});
  s.step({{1, 510, 4}, {4, 70}, {3, 1, 37}});
  s.check_cache();
}

TEST_CASE("Each head dim works with each cache dtype", "[layout]") {
  const uint32_t head_dim = GENERATE(4, 20, 64, 72, 128, 192, 256);
  const DType dtype = GENERATE(kBF16, kF16, kFP8);
  const uint32_t page_size = GENERATE(2, 16);
  Scheduler s({.head_dim = head_dim, .dtype = dtype, .page_size = page_size, .pages = 1024 / page_size});
  run_every_operation(s);
}

TEST_CASE("Each page size works with each class of head dim and each cache dtype", "[layout]") {
  const uint32_t page_size = GENERATE(1, 4, 8, 32, 64, 128, 256);
  const uint32_t head_dim = GENERATE(36, 128, 252);
  const DType dtype = GENERATE(kBF16, kF16, kFP8);
  Scheduler s({.head_dim = head_dim, .dtype = dtype, .page_size = page_size, .pages = 2048 / page_size});
  run_every_operation(s);
}

TEST_CASE("Every operation runs on a few unlike layouts", "[layout][short]") {
  const auto [head_dim, dtype, page_size] = GENERATE(table<uint32_t, DType, uint32_t>(
      {{128, kBF16, 16}, {128, kFP8, 16}, {20, kF16, 1}, {256, kBF16, 4}, {72, kFP8, 2}}));
  Scheduler s({.head_dim = head_dim, .dtype = dtype, .page_size = page_size, .pages = 1024 / page_size});
  run_every_operation(s);
}

}  // namespace
}  // namespace attnd::testing
