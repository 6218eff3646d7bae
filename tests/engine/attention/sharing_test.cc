// Rows that start with the same pages, which a step reads once for all of them.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

// Forks sequence 0 as 1, 2, ..., and returns for each a row that writes `tokens` there, however often it is sent.
Rows fork_rows(Scheduler& s, uint32_t forks, uint32_t position, uint32_t tokens = 1) {
  Rows rows;
  for (uint32_t fork = 1; fork <= forks; ++fork) {
    s.fork(0, {fork});
    rows.push_back(rewound(fork, position, tokens));
  }
  return rows;
}

TEST_CASE("A prefix and its forks attend as rows of their own would", "[sharing][fork][short]") {
  Scheduler s;
  s.fill(0, 700);
  Rows rows = fork_rows(s, 3, 700);
  rows.insert(rows.begin() + 1, {9, 0});
  rows.push_back(rewound(0, 400));
  s.step(rows);
  s.check_cache();
}

TEST_CASE("Forks share a prefix in every layout and number", "[sharing][fork]") {
  const auto [head_dim, dtype, page_size] =
      GENERATE(table<uint32_t, DType, uint32_t>({{128, kBF16, 16}, {64, kFP8, 1}, {256, kF16, 256}, {36, kBF16, 4}}));
  Scheduler s({.head_dim = head_dim, .dtype = dtype, .page_size = page_size});
  s.fill(0, 1300);
  const Rows all = fork_rows(s, 40, 1300);
  for (const auto& [forks, group] : {std::pair{2, 1U}, {16, 4U}, {17, 7U}, {40, 4U}, {3, 64U}}) {
    const Rows rows(all.begin(), all.begin() + forks);
    s.step(rows, {.group = group});
    s.step(rows, {.group = group, .inputs_in = Memory::kDevice, .outputs_in = Memory::kDevice});
  }
}

TEST_CASE("Each member of a shared prefix keeps its own options and tokens", "[sharing][options]") {
  Scheduler s({.head_dim = 128});
  s.fill(0, 1500);
  Rows rows = fork_rows(s, 6, 1500);
  rows[1].rope_position = 900000;
  rows[2].tokens = 5;
  rows[2].rope_position = 7;
  rows[4].position = 1100;
  // The first window starts at one place for the rows of one token at 1,500. The second just hides nothing.
  for (const uint32_t window : {0, 1000, 1505}) {
    s.step(rows, {.options = {.window = window, .softcap = 9, .sinks = Values(8, 2), .inv_freq = frequencies(48)}});
  }
}

TEST_CASE("Random trees of forks decode correctly", "[sharing][fork]") {
  const uint32_t forks = GENERATE(6, 45);
  Scheduler s({.pages = 4096});
  std::vector<uint32_t> lengths = {900};
  s.fill(0, lengths[0]);
  for (uint32_t fork = 1; fork <= forks; ++fork) {
    const uint32_t source = s.random().between(0, fork - 1);
    const uint32_t kept = lengths[source] - s.random().between(0, 1) * s.random().between(0, lengths[source] / 2);
    const uint32_t own = s.random().between(1, 400);
    s.fork(source, {fork}, kept);
    s.step({{fork, kept, own}}, {.mode = Mode::kAppendOnly});
    lengths.push_back(kept + own);
  }
  for (uint32_t step = 0; step < 3; ++step) {
    Rows rows;
    for (const uint32_t fork : s.random().permutation(forks + 1)) rows.push_back({fork, lengths[fork]++});
    s.submit(rows);
  }
  s.finish();
}

TEST_CASE("Rows share the scheduler's pages, even one that the step writes", "[sharing][scheduler-pages]") {
  Scheduler s({.pages = 128, .scheduler_pages = 128});
  const Pages table = s.random().permutation(64);
  s.fill(0, 1024, 0, table);
  Rows rows;
  for (uint32_t i = 1; i <= 4; ++i) {
    rows.push_back(paged(i, 1024, 1, table));
    rows.back().pages->push_back(100 + i);
  }
  s.step(rows);
  rows.push_back({0, 300});
  s.step(rows, {.options = {.scale = 0}});
}

TEST_CASE("A shared prefix leaves a row its bits, whatever the other members' queries", "[sharing][invariance]") {
  const auto [head_dim, dtype, group] =
      GENERATE(table<uint32_t, DType, uint32_t>({{128, kBF16, 4}, {64, kFP8, 3}, {256, kF16, 32}}));
  Scheduler s({.kv_heads = 1, .head_dim = head_dim, .dtype = dtype, .batch_invariant = true});
  s.fill(0, 4200);
  Rows rows = fork_rows(s, 24, 4200);
  for (TestRow& row : rows) row.unchecked = row.sequence > 1;

  for (const Options& options : {Options{}, Options{.window = 3000, .softcap = 9, .inv_freq = frequencies(16)}}) {
    const Tokens token = s.draw(1, group);
    const Reply alone = s.step({rows[0]}, {.group = group, .data = token, .options = options});
    for (const float factor : {1.0F, 2000.0F, NAN}) {
      CAPTURE(factor);
      Tokens others = s.draw(rows.size() - 1, group);
      others.q = scaled(others.q, factor);
      const Reply together = s.step(rows, {.group = group, .data = token + others, .options = options});
      check_same_bits(slice(together.out, rows.size(), 0) + slice(together.lse, rows.size(), 0), alone.out + alone.lse);
    }
  }
}

}  // namespace
}  // namespace attnd::testing
