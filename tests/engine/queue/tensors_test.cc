// Where tensors lie, and which results a step has.
#include <sys/mman.h>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum Memory;

TEST_CASE("Tensors and results lie in host, mapped or device memory", "[tensors]") {
  Scheduler s({.head_dim = GENERATE(20U, 128U)});
  Rows rows = s.fill_each({3000, 0, 50});
  rows[2].tokens = 75;
  for (const Memory inputs : {kHost, kMapped, kDevice}) {
    for (const Memory outputs : {kHost, kMapped, kDevice}) {
      s.step({rows[0]}, {.group = 3, .output = DType::kBF16, .inputs_in = inputs, .outputs_in = outputs});
      s.step(rows, {.inputs_in = inputs, .outputs_in = outputs});
    }
  }
}

TEST_CASE("A step runs in device memory", "[tensors][short]") {
  Scheduler s({.head_dim = 128});
  Rows rows = s.fill_each({1500, 10});
  rows[1].tokens = 40;
  s.step(rows, {.output = DType::kBF16, .inputs_in = kDevice, .outputs_in = kDevice});
}

TEST_CASE("A buffer that is rewritten between steps is never read stale", "[tensors]") {
  Scheduler s;
  const Rows rows = s.fill_each({2000});
  // Each step's buffers are freed before the next step asks for the same sizes.
  for (const Memory memory : {kMapped, kDevice}) {
    for (int round = 0; round < 50; ++round) s.step(rows, {.inputs_in = memory, .outputs_in = memory});
  }
}

TEST_CASE("Host tensors of many megabytes arrive whole", "[tensors]") {
  Scheduler s({.kv_heads = 8, .head_dim = 128, .pages = 256});
  Rows rows;
  for (uint32_t i = 0; i < 16; ++i) rows.push_back({i, 0, 60 + i});
  s.step(rows, {.input = DType::kF32});
  s.check_cache();
}

TEST_CASE("A step has only the results that it asks for", "[tensors]") {
  Scheduler s;
  const Memory outputs = GENERATE(kHost, kDevice);
  Rows rows = s.fill_each({2000, 3});
  for (const uint32_t tokens : {1, 50}) {
    rows[1].tokens = tokens;
    const Reply bare = s.step(rows, {.outputs_in = outputs, .skip_read_back = true, .return_lse = false});
    CHECK((bare.k_rd + bare.v_rd + bare.lse).empty());
    s.check_cache();
    CHECK(s.step(rows, {.mode = Mode::kAppendOnly, .outputs_in = outputs, .skip_read_back = true}).out.empty());
    s.check_cache();
    CHECK(s.step({{0, 2000}}, {.mode = Mode::kAttendOnly, .outputs_in = outputs}).k_rd.empty());
  }
}

TEST_CASE("A buffer keeps its bytes, and moves", "[tensors]") {
  Scheduler s;
  const Memory memory = GENERATE(kMapped, kDevice);
  const Values written = s.random().normal(1001);
  Buffer first = s.engine().allocate(memory, 4004);
  first.write(std::as_bytes(std::span(written)));
  const Buffer second = std::move(first);
  CHECK(second.memory() == memory);
  CHECK(second.bytes().size() == 4004);

  Values read(written.size());
  second.read(std::as_writable_bytes(std::span(read)));
  check_same_bits(read, written);
  CHECK_THROWS_AS(s.engine().allocate(memory, size_t{1} << 50), EngineError);
  s.step({{1, 0}});
}

TEST_CASE("A cache read returns any range of any layer", "[tensors][read]") {
  Scheduler s({.layers = 2, .head_dim = 72});
  s.fill(1, 40);
  s.fill(1, 700, 1);
  s.read(1, 0, 0, 40);
  s.read(1, 1, 9, 33);
  s.read(1, 1, 699, 1);
  s.read(1, 1, 1, 698);
  s.finish();
}

TEST_CASE("Host inputs are right on both sides of the most that is staged", "[tensors]") {
  Scheduler s({.kv_heads = 8, .head_dim = 128, .pages = 300});
  // In bf16, 256 tokens have 2 MiB of q at this first group, and 512 KiB of k at any.
  for (const uint32_t group : {4, 1}) {
    for (const uint32_t count : {256, 257}) {
      Rows rows;
      for (uint32_t row = 0; row < count; ++row) rows.push_back(rewound(row, 0));
      s.step(rows, {.group = group, .inputs_in = kMapped});
    }
  }
}

TEST_CASE("A chunk that is already in the cache's format is appended and read back", "[tensors][extend][short]") {
  const auto [head_dim, dtype, page_size] = GENERATE(table<uint32_t, DType, uint32_t>(
      {{128, DType::kBF16, 16}, {64, DType::kF16, 1}, {256, DType::kBF16, 4}, {128, DType::kF16, 256}}));
  Scheduler s({.layers = 2, .kv_heads = 3, .head_dim = head_dim, .dtype = dtype, .page_size = page_size});
  s.step({{1, 0, 3}, {2, 0, 5001}}, {.mode = Mode::kAppendOnly, .layer = 1, .output = dtype, .inputs_in = kDevice});
  s.step({{2, 5001, 1}, {1, 3, 37}}, {.layer = 1, .output = dtype});
  s.step({{1, 0, 45}}, {.mode = Mode::kAppendOnly, .skip_read_back = true});
  s.check_cache();
}

TEST_CASE("Pinned pages are given back, even by a kernel that is told to stay", "[tensors][parking]") {
  constexpr size_t kBytes = 130 << 20;  // more than may wait for it to park by itself
  Scheduler s({.park_after = std::nullopt});
  void* data = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(data != MAP_FAILED);
  std::shared_ptr<void> owner(data, [](void* pages) { munmap(pages, kBytes); });
  const std::weak_ptr<void> watched = owner;
  {
    const Buffer pinned = s.engine().pin({static_cast<std::byte*>(data), kBytes}, std::move(owner));
    s.step({{1, 0}});
    CHECK(!watched.expired());
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!watched.expired() && std::chrono::steady_clock::now() < deadline) s.step({rewound(1, 1)});
  CHECK(watched.expired());
  s.step({rewound(1, 1)});
}

}  // namespace
}  // namespace attnd::testing
