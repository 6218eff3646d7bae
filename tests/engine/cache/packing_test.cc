// A packed cache, beside an unpacked one. ATTND_TEST_PACK=on also runs every other case on one, where it can be.
#include <cmath>

#include "attnd/tests/engine/harness/checks.h"
#include "attnd/tests/engine/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

// A third of the keys get one value that is patched, and another third two, which make them wide.
Tokens with_misfits(Tokens tokens, uint32_t head_dim) {
  for (size_t first = 0, vector = 0; first < tokens.k.size(); first += head_dim, ++vector) {
    for (size_t i = 0; i < vector % 3; ++i) tokens.k[first + 7 + i] = 0x1p-40F;
  }
  return tokens;
}

TEST_CASE("A packed cache gives the bits of an unpacked one, through forks, rewinds and reads", "[packing][short]") {
  const auto [head_dim, page_size] = GENERATE(table<uint32_t, uint32_t>({{64, 8}, {128, 16}, {256, 64}}));
  Scheduler plain({.head_dim = head_dim, .page_size = page_size, .batch_invariant = true, .packed = false});
  std::vector<Tokens> data;
  std::vector<Values> want;
  const std::vector<Rows> steps = {
      {{1, 0, 300}}, {{1, 300}, {2, 300, 3}}, {rewound(2, 290, 1)}, {{1, 301, 70}, {2, 291}}};
  const auto run = [&](Scheduler& s, size_t step) {
    if (step == 1) s.fork(1, {2});
    return s.step(steps[step], {.data = data[step]}).out;
  };
  for (const uint32_t tokens : {300, 4, 1, 71}) {
    data.push_back(with_misfits(plain.draw(tokens), head_dim));
    want.push_back(run(plain, want.size()));
  }

  Scheduler packed({.head_dim = head_dim, .page_size = page_size, .batch_invariant = true, .packed = true});
  for (size_t step = 0; step < steps.size(); ++step) check_same_bits(run(packed, step), want[step]);
  packed.read(2, 0, 0, 292);
  packed.finish();
}

TEST_CASE("A packed cache counts its wide vectors", "[packing]") {
  Scheduler s({.packed = true});
  const Values ones = s.uniform(Values(30, 1));
  s.step({{1, 0, 30}}, {.mode = Mode::kAppendOnly, .data = with_misfits({.k = ones, .v = ones}, 64)});
  s.step({{1, 29}}, {.mode = Mode::kAttendOnly});  // the count may lag by a command
  CHECK(s.engine().statistics().packed_vectors == 30 * 2 * 2);
  CHECK(s.engine().statistics().wide_vectors == 20);
}

TEST_CASE("A cache that cannot be packed is refused, with the reason", "[packing]") {
  for (Setup setup : {Setup{.head_dim = 96}, Setup{.dtype = DType::kF16}, Setup{.page_size = 4}}) {
    setup.packed = true;
    CHECK_THROWS_WITH(Engine(config_of(setup)), ContainsSubstring("packing needs bf16"));
  }
}

}  // namespace
}  // namespace attnd::testing
