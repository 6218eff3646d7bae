// Many steps at once: the ring, merging, reused plans, parking and threads.
#include <deque>
#include <future>
#include <thread>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

std::deque<Scheduler> more_names(Scheduler& s, int count) {
  std::deque<Scheduler> names;
  for (int i = 0; i < count; ++i) names.emplace_back(s, "name " + std::to_string(i));
  return names;
}

TEST_CASE("Dependent steps overflow the ring, and run in order", "[ring]") {
  Scheduler s({.layers = GENERATE(1U, 3U), .head_dim = 128});
  const uint32_t layers = s.model().cache().layers;
  for (uint32_t layer = 0; layer < layers; ++layer) s.fill(1, 1000, layer);
  {
    const Hold hold(s.engine());
    const uint64_t before = s.engine().statistics().commands;
    for (uint32_t i = 0; i < 120; ++i) s.submit({{1, 1000 + i / layers}, {2, i / layers}}, {.layer = i % layers});
    CHECK(s.engine().statistics().commands - before < 120);
  }
  s.finish();
}

TEST_CASE("Queued steps do not overwrite what earlier ones still read", "[ring][rewind]") {
  Scheduler s({.head_dim = 128});
  s.fill(1, 3000);
  {
    const Hold hold(s.engine());
    for (uint32_t i = 0; i < 30; ++i) {
      s.submit({rewound(1, 2990, 1 + i % 3 * 4)});
      s.read(1, 0, 2989, 2);
      s.submit({{1, 2990}}, {.mode = Mode::kAttendOnly});
    }
  }
  s.finish();
}

TEST_CASE("The ring's counters pass 2^31 and 2^32", "[ring]") {
  const uint64_t edge = GENERATE(uint64_t{1} << 31, uint64_t{1} << 32);
  Scheduler s({.first_command = edge - GENERATE(0, 1, 13)});
  const bool queued = GENERATE(false, true);
  s.fill(1, 1500);
  {
    const auto hold = queued ? std::make_unique<Hold>(s.engine()) : nullptr;
    for (uint32_t position = 1500; position < 1530; ++position) {
      s.submit({{1, position}});
      if (!queued) s.finish();
    }
  }
  s.finish();
  CHECK(s.engine().statistics().commands > 13);
}

TEST_CASE("Waiting steps of different names share a command", "[ring][merge][short]") {
  Scheduler s({.layers = 2, .head_dim = 128, .dtype = GENERATE(DType::kBF16, DType::kFP8)});
  const std::vector<Call> calls = {
      {},
      {.layer = 1, .group = 1, .input = DType::kF32, .output = DType::kF16},
      {.group = 7, .options = {.window = 100, .softcap = 5}, .skip_read_back = true},
      {.layer = 1, .group = 2, .options = {.sinks = {4, 5, 6, 7}, .inv_freq = frequencies(9)}},
      {.options = {.scale = -0.05F, .inv_freq = frequencies(64), .interleaved = true}, .return_lse = false},
      {.mode = Mode::kAttendOnly, .layer = 1, .inputs_in = Memory::kDevice, .outputs_in = Memory::kDevice}};
  std::deque<Scheduler> names = more_names(s, 6);
  const auto length = [](uint32_t i) { return 1100 - 200 * i; };
  for (uint32_t i = 0; i < names.size(); ++i) {
    if (s.model().cache().dtype == DType::kFP8) names[i].use_scales({0.25F / static_cast<float>(1 << i), 0.5F});
    names[i].fill(1, length(i), calls[i].layer);
  }
  {
    const Hold hold(s.engine());
    s.fill_ring();
    for (uint32_t i = 0; i < names.size(); ++i) names[i].submit({{1, length(i) - (i == 5 ? 1 : 0)}}, calls[i]);
  }
  for (Scheduler& name : names) name.finish();
  CHECK(s.engine().statistics().merged_steps == names.size());
}

TEST_CASE("More names wait than one command takes", "[ring][merge]") {
  Scheduler s;
  std::deque<Scheduler> names = more_names(s, 150);
  {
    const Hold hold(s.engine());
    s.fill_ring();
    for (uint32_t position = 0; position < 3; ++position) {
      for (Scheduler& name : names) name.submit({{1, position}, {2, 2 * position, 2}});
    }
  }
  for (Scheduler& name : names) name.finish();
  CHECK(s.engine().statistics().merged_steps > names.size());
}

TEST_CASE("A page passes between names whose steps wait together", "[ring][merge]") {
  Scheduler s({.pages = 2});
  std::deque<Scheduler> names = more_names(s, 20);
  {
    const Hold hold(s.engine());
    s.fill_ring();
    for (Scheduler& name : names) {
      name.submit({{1, 0, 3}});
      CHECK(name.release({1}) == 1);
    }
  }
  for (Scheduler& name : names) name.finish();
}

TEST_CASE("A name's new client sees the step that its last one left waiting", "[ring][merge]") {
  Scheduler s;
  s.fill(1, 3000);
  {
    const Hold hold(s.engine());
    s.fill_ring();
    s.submit({{1, 3000}});
    s.reopen();
    s.submit({{1, 3001}});
  }
  s.finish();
  CHECK(s.engine().statistics().merged_steps == 0);
}

TEST_CASE("Names that share the scheduler's pages see each other's steps in order", "[ring][merge][scheduler-pages]") {
  Scheduler s({.scheduler_pages = 1});
  std::deque<Scheduler> names = more_names(s, 24);
  {
    const Hold hold(s.engine());
    s.fill_ring();
    for (uint32_t i = 0; i < names.size(); ++i) {
      const bool writes = i % 3 != 0;
      const Call call{.mode = writes ? Mode::kBoth : Mode::kAttendOnly, .options = {.scale = 0}};
      names[i].submit({paged(1, writes ? i % 5 : 4, 1, {0})}, call);
    }
  }
  for (Scheduler& name : names) name.finish();
}

TEST_CASE("A token's layers share one plan", "[ring][layers]") {
  Scheduler s({.layers = 6});
  for (uint32_t layer = 0; layer < 6; ++layer) s.fill(1, 1020, layer);
  for (uint32_t position = 1020; position < 1028; ++position) {
    const uint64_t before = s.engine().statistics().plans;
    for (uint32_t layer = 0; layer < 6; ++layer) s.submit({{1, position}, {2, position - 1020}}, {.layer = layer});
    s.finish();
    CHECK(s.engine().statistics().plans == before + 1);
  }
}

TEST_CASE("Steps that only look alike do not share a plan", "[ring]") {
  Scheduler s({.scheduler_pages = 4});
  Scheduler other(s, "other");
  const Rows rows = s.fill_each({700});
  other.fill_each({700});
  for (const Call& call :
       std::vector<Call>{{}, {.group = 2}, {.options = {.window = 30}}, {.mode = Mode::kAppendOnly}, {}}) {
    s.step(rows, call);
  }
  other.step(rows);
  for (const uint32_t rope_position : {5, 900}) {
    s.step({{0, 700, 1, true, {}, 0, rope_position}}, {.options = {.inv_freq = frequencies(32)}});
  }

  s.step(rows);
  s.fork(0, {1});
  s.step(rows);
  s.release({0});
  other.fill(1, 100);
  s.fill(0, 700);
  s.step(rows);
  for (const PageId page : {0, 1, 2}) s.step({paged(5, 16, 1, {page, page + 1})});
  s.check_cache();
}

TEST_CASE("Steps arrive while the kernel is parking", "[ring][parking]") {
  const std::chrono::nanoseconds park_after = GENERATE(0ns, 1ns, 20'000ns, 200'000ns);
  Scheduler s({.kv_heads = 1, .park_after = park_after});
  for (uint32_t round = 0; round < 600; ++round) {
    // Sleeping is too coarse to hit the moment.
    const auto gap = std::chrono::nanoseconds(s.random().between(0, 2 * park_after.count() + 20'000));
    for (const auto until = std::chrono::steady_clock::now() + gap; std::chrono::steady_clock::now() < until;) {
    }
    s.submit({rewound(1, round % 50)}, {.group = 1});
    if (round % 3 != 0) s.finish();
  }
  s.finish();
}

TEST_CASE("The kernel parks when idle and comes back, unless told to stay", "[ring][parking]") {
  if (!on_gpu()) ATTND_SKIP("only the CUDA backend parks");
  const bool parks = GENERATE(true, false);
  Scheduler s({.park_after = parks ? std::optional(1ms) : std::nullopt});
  for (uint32_t position = 0; position < 5; ++position) {
    s.step({{1, position}});
    std::this_thread::sleep_for(30ms);
  }
  const uint64_t launches = s.engine().statistics().launches;
  CAPTURE(parks, launches);
  CHECK((parks ? launches >= 5 : launches == 1));
}

TEST_CASE("Threads use the same sequence ids under their own names", "[ring][threads]") {
  Scheduler s({.layers = 2});
  std::deque<Scheduler> names = more_names(s, 12);
  std::vector<std::future<void>> threads;
  for (uint32_t i = 0; i < names.size(); ++i) {
    threads.push_back(std::async(std::launch::async, [&name = names[i], i] {
      const Call call{.layer = i % 2, .group = 1 + i % 4};
      name.step({{0, 0, 20 * i + 1}}, call);
      for (uint32_t step = 1; step <= 60; ++step) {
        name.submit({{0, 20 * i + step}}, call);
        if (step % (1 + i % 3) == 0) name.finish();
      }
      name.fork(0, {1});
      name.step({rewound(1, 7)}, call);
      name.check_cache();
      name.engine().close(name.handle()).value();
    }));
  }
  for (auto& thread : threads) thread.wait();
  for (auto& thread : threads) thread.get();
  CHECK(s.free_pages() == 1024);
}

}  // namespace
}  // namespace attnd::testing
