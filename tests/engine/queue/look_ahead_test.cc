// What the kernel fetches between steps must never show in a result. The CPU backend ignores guesses.
#include <thread>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using enum DType;

constexpr uint32_t kPageSize = 16;
constexpr std::chrono::hours kNever(1);

// On a GPU, with two K/V heads, it gives each block a few tiles.
uint32_t context() { return on_gpu() ? 20480 : 1024; }

Setup with_room(Setup setup) {
  setup.pages = 4 * context() / setup.page_size;
  return setup;
}

bool looks_ahead(const Setup& setup) { return on_gpu() && setup.look_ahead && setup.park_after != 0ns; }

// Leaves the kernel the time to fetch all that it will.
Reply step_and_rest(Scheduler& s, const Rows& rows, const Call& call) {
  Reply reply = s.step(rows, call);
  std::this_thread::sleep_for(1ms);
  return reply;
}

// A sequence in two layers, whose last step was in the second. So the first is what the kernel holds.
struct Guessed {
  Guessed(bool look_ahead, bool in_scheduler_pages, std::chrono::nanoseconds park_after)
      : s(with_room({.layers = 2,
                     .scheduler_pages = in_scheduler_pages ? 2 * context() / kPageSize : 0,
                     .park_after = park_after,
                     .look_ahead = look_ahead})) {
    if (in_scheduler_pages) table = s.random().permutation(context() / kPageSize + 1);
    for (const uint32_t layer : {0, 1}) s.fill(0, context(), layer, table);
    rows = {{.position = context(), .rewind = !in_scheduler_pages}};
    step_and_rest(s, rows, {.layer = 1});
  }

  Scheduler s;
  std::optional<Pages> table;
  Rows rows;  // of the step that is compared
};

// Returns the statistics of the run that looks ahead, if this backend does.
std::optional<Statistics> check_unchanged_by_guess(bool in_scheduler_pages,
                                                   const std::function<void(Guessed&)>& meanwhile,
                                                   std::chrono::nanoseconds park_after = kNever) {
  if (default_park_after() == 0ns) park_after = 0ns;
  Statistics statistics;
  const auto run = [&](bool look_ahead) {
    Guessed guessed(look_ahead, in_scheduler_pages, park_after);
    meanwhile(guessed);
    const Reply reply = step_and_rest(guessed.s, guessed.rows, {});
    statistics = guessed.s.engine().statistics();
    return reply.out + reply.lse;
  };
  const Values without = run(false);
  CHECK(statistics.guessed_tiles == 0);
  check_same_bits(run(true), without);
  if (!on_gpu() || park_after == 0ns) return std::nullopt;
  if (park_after == kNever) CHECK(statistics.guessed_tiles > 0);
  return statistics;
}

constexpr Mode kAppendOnly = Mode::kAppendOnly;

TEST_CASE("A right guess changes no bit", "[look-ahead]") {
  const auto statistics = check_unchanged_by_guess(GENERATE(false, true), [](Guessed&) {});
  if (statistics) CHECK(statistics->used_tiles == statistics->guessed_tiles);
}

TEST_CASE("A guess does not outlive an append to its tiles", "[look-ahead]") {
  check_unchanged_by_guess(true, [](Guessed& g) { g.s.step({{0, 0, context()}}, {.mode = kAppendOnly}); });
  check_unchanged_by_guess(true, [](Guessed& g) { g.s.step({{0, 70}}); });
  check_unchanged_by_guess(true, [](Guessed& g) { g.rows = {{0, 127}}; });  // the last slot of a guessed tile
}

TEST_CASE("A guess does not outlive a rewind", "[look-ahead][rewind]") {
  check_unchanged_by_guess(false, [](Guessed& g) { g.s.step({rewound(0, 5, context() - 5)}, {.mode = kAppendOnly}); });
  check_unchanged_by_guess(false, [](Guessed& g) { g.rows = {rewound(0, context() - 200)}; });
}

TEST_CASE("A guess survives a fork, and does not outlive a copy on write", "[look-ahead][fork]") {
  const uint32_t position = GENERATE(context(), context() - 3, 130U);
  check_unchanged_by_guess(false, [&](Guessed& g) {
    g.s.fork(0, {1});
    g.rows = {rewound(0, position), {1, context()}};
  });
}

TEST_CASE("A guess does not outlive its pages' release and reuse", "[look-ahead][release]") {
  const int times = GENERATE(1, 2);  // whichever way the free list turns, the pages come back in order once
  check_unchanged_by_guess(false, [&](Guessed& g) {
    for (int i = 0; i < times; ++i) {
      g.s.release({0});
      g.s.fill(0, context() + 1);
    }
  });
}

TEST_CASE("A guess does not outlive a change to the page table", "[look-ahead][scheduler-pages]") {
  const uint32_t entry = GENERATE(0, 7, 9);
  check_unchanged_by_guess(true, [&](Guessed& g) {
    g.rows[0].pages = g.table;
    g.rows[0].pages->at(entry) = g.table->at(40);
  });
}

TEST_CASE("A guess does not outlive another name's step", "[look-ahead][scheduler-pages]") {
  const Mode mode = GENERATE(kAppendOnly, Mode::kBoth);
  const uint32_t layer = GENERATE(0, 1);
  check_unchanged_by_guess(true, [&](Guessed& g) {
    Scheduler other(g.s, "other");
    step_and_rest(other, {paged(0, 200, 2, *g.table)}, {.mode = mode, .layer = layer});
  });
}

TEST_CASE("A guess does not outlive parking", "[look-ahead][parking]") {
  const std::chrono::nanoseconds park_after = GENERATE(3us, 100us);  // while it is fetching, and after
  const auto statistics = check_unchanged_by_guess(
      true, [](Guessed&) {}, park_after);
  if (!statistics) return;
  CHECK(statistics->launches > 1);
  CHECK(statistics->used_tiles == 0);
}

TEST_CASE("Guesses hit across layers and tokens, in every layout, and are counted", "[look-ahead][layers]") {
  const auto [head_dim, dtype, page_size] = GENERATE(table<uint32_t, DType, uint32_t>(
      {{128, kBF16, 16}, {64, kF16, 8}, {256, kBF16, 256}, {128, kFP8, 32}, {256, kFP8, 16}, {36, kBF16, 2}}));
  Setup setup = with_room({.layers = 2, .head_dim = head_dim, .dtype = dtype, .page_size = page_size});
  if (setup.park_after != 0ns) setup.park_after.reset();
  Scheduler s(setup);
  const uint32_t start = context() / 2 + 14;
  for (const uint32_t layer : {0, 1}) s.fill(0, start, layer);
  for (uint32_t step = 0; step < 8; ++step) {
    const uint32_t layer = step % 2;
    step_and_rest(s, {{0, start + step / 2}}, {.layer = layer, .group = 1, .options = {.window = layer * 3000}});
  }

  const Statistics statistics = s.engine().statistics();
  CHECK(statistics.used_tiles <= statistics.guessed_tiles);
  CHECK(statistics.used_tiles >= statistics.guessed_tiles * 3 / 4);
  CHECK((statistics.used_tiles > 0) == (looks_ahead(setup) && page_size >= 8));
}

TEST_CASE("Steps arrive at every stage of looking ahead, in any order of the layers", "[look-ahead]") {
  Scheduler s(with_room({.layers = 3, .head_dim = 128}));
  std::vector<Tokens> tokens;
  std::vector<Values> first;
  const Rows rows = {rewound(0, context())};
  for (uint32_t layer = 0; layer < 3; ++layer) {
    s.fill(0, context(), layer);
    tokens.push_back(s.draw(1));
    first.push_back(s.step(rows, {.layer = layer, .data = tokens[layer]}).out);
  }
  Rows unchecked = rows;
  unchecked[0].unchecked = true;
  for (uint32_t round = 0; round < 300; ++round) {
    const uint32_t before = s.random().between(0, 2);
    const uint32_t layer = s.random().between(0, 2);
    s.submit(unchecked, {.layer = before, .data = tokens[before]});
    const auto gap = std::chrono::nanoseconds(s.random().between(0, 80'000));
    for (const auto until = std::chrono::steady_clock::now() + gap; std::chrono::steady_clock::now() < until;) {
    }
    check_same_bits(s.step(unchecked, {.layer = layer, .data = tokens[layer]}).out, first[layer]);
  }
}

TEST_CASE("The arena starts again between guesses", "[look-ahead][arena]") {
  constexpr uint32_t kTokens = 150'000;  // of 4 bytes each in a table, so that 56 tables fill the arena
  Scheduler s({.kv_heads = 1, .head_dim = 4, .page_size = 1, .pages = kTokens + 100});
  for (uint32_t position = 0; position < kTokens; position += 50'000)
    s.step({{0, position, 50'000}}, {.mode = kAppendOnly});
  const uint64_t before = s.engine().statistics().commands;
  for (uint32_t step = 0; step < 60; ++step) {
    s.fork(0, {1});
    s.step({{1, kTokens}}, {.group = 1});
    s.release({1});
  }
  CHECK(s.engine().statistics().commands - before == 2 * 60 + 1);  // each has an upload, and one has two
}

}  // namespace
}  // namespace attnd::testing
