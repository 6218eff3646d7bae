// With batch invariance, a token's bits depend only on its q, on what it sees, and on the options.
#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

// The results of the `tokens` tokens from `first` on, in a step of `rows`.
Values results_of(const Reply& reply, const Rows& rows, uint32_t first, uint32_t tokens) {
  return slice(reply.out, tokens_in(rows), first, tokens) + slice(reply.lse, tokens_in(rows), first, tokens);
}

TEST_CASE("Forks in lockstep have the bits of one row alone", "[invariance][fork]") {
  const uint32_t prompt = GENERATE(5, 4090);
  Scheduler s({.batch_invariant = true});
  s.fill(0, prompt);
  s.fill(9, 7000);
  s.fork(0, {1, 2, 3, 4, 5});
  for (uint32_t step = 0; step < 10; ++step) {
    const Tokens token = s.draw(1);
    const Reply alone = s.step({{0, prompt + step}}, {.data = token});
    Rows rows = {{9, 7000 + step}};
    Tokens data = s.draw(1);
    for (uint32_t fork = 1; fork <= 5; ++fork) {
      rows.push_back({fork, prompt + step});
      data = data + token;
    }
    const Reply together = s.step(rows, {.data = data});
    for (uint32_t fork = 1; fork <= 5; ++fork)
      check_same_bits(results_of(together, rows, fork, 1), alone.out + alone.lse);
  }
}

TEST_CASE("A row has the same bits in any company", "[invariance][extend]") {
  const auto [kv_heads, head_dim, dtype] =
      GENERATE(table<uint32_t, uint32_t, DType>({{2, 128, kBF16}, {1, 64, kFP8}, {1, 256, kF16}}));
  Scheduler s({.kv_heads = kv_heads, .head_dim = head_dim, .dtype = dtype, .batch_invariant = true});
  const Rows filled = s.fill_each({3000, 5000, 0, 200});
  Rows crowd;
  for (uint32_t i = 10; i < 160; ++i) crowd.push_back(rewound(i, 0));
  const std::vector<Rows> companies = {{filled[1]}, {filled[3], rewound(2, 0, 150)}, crowd};

  for (const Options& options : {Options{}, Options{.window = 1500, .softcap = 9, .inv_freq = frequencies(16)}}) {
    for (const uint32_t tokens : {1, 4, 20, 70}) {
      const TestRow row = rewound(0, 3000, tokens);
      const Tokens data = s.draw(tokens);
      const Reply alone = s.step({row}, {.data = data, .options = options});
      for (Rows rows : companies) {
        const uint32_t before = tokens_in(rows);
        rows.push_back(row);
        INFO(to_text(rows, {.options = options}) << "; the last row has " << tokens << " tokens");
        const Reply together = s.step(rows, {.data = s.draw(before) + data, .options = options});
        check_same_bits(results_of(together, rows, before, tokens), alone.out + alone.lse);
      }
    }
  }
}

TEST_CASE("A token has the same bits in a prefill, in a chunk and alone", "[invariance][extend]") {
  const auto [head_dim, dtype] = GENERATE(table<uint32_t, DType>({{128, kBF16}, {64, kFP8}, {256, kF16}}));
  const Options options = GENERATE(Options{}, Options{.window = 600, .softcap = 9, .inv_freq = frequencies(16)});
  Scheduler s({.kv_heads = 1, .head_dim = head_dim, .dtype = dtype, .batch_invariant = true});
  std::vector<std::pair<uint32_t, Tokens>> chunks;
  Tokens all = s.draw(510);
  for (const uint32_t tokens : {1, 1, 1, 505, 9, 1, 40}) {
    chunks.emplace_back(tokens, s.draw(tokens));
    all = all + chunks.back().second;
  }
  const Rows whole = {{.sequence = 0, .position = 0, .tokens = 1068, .unchecked = true}};
  const Reply prefill = s.step(whole, {.data = all, .options = options});
  uint32_t position = 510;
  for (const auto& [tokens, data] : chunks) {
    const Reply chunk = s.step({rewound(0, position, tokens)}, {.data = data, .options = options});
    check_same_bits(results_of(prefill, whole, position, tokens), chunk.out + chunk.lse);
    position += tokens;
  }
}

// On a GPU, a wide item that folds takes slots out of the tile rings, and the items after it must find them again.
TEST_CASE("Rows keep their bits where each block has items of every kind", "[invariance][extend]") {
  Scheduler s({.kv_heads = 1, .head_dim = GENERATE(64U, 128U), .batch_invariant = true});
  s.fill(0, 1100);
  const Rows kinds = {{0, 90}, {0, 240}, {0, 0, 17}, {0, 500, 17}, {0, 700, 17}, {0, 1010, 17}};
  std::vector<std::pair<Tokens, Reply>> alone;
  for (const TestRow& row : kinds) {
    const Tokens data = s.draw(row.tokens, 4);
    alone.emplace_back(data, s.step({row}, {.mode = Mode::kAttendOnly, .group = 4, .data = data}));
  }

  Rows rows;
  Tokens data;
  Values out;
  for (uint32_t fork = 1; fork <= 600; ++fork) {
    const uint32_t kind = s.random().between(0, kinds.size() - 1);
    s.fork(0, {fork});
    rows.push_back(
        {.sequence = fork, .position = kinds[kind].position, .tokens = kinds[kind].tokens, .unchecked = true});
    data = std::move(data) + alone[kind].first;
    out = std::move(out) + alone[kind].second.out;
  }
  check_same_bits(s.step(rows, {.mode = Mode::kAttendOnly, .group = 4, .data = data}).out, out);
}

TEST_CASE("A row has the same bits wherever its pages lie", "[invariance][scheduler-pages]") {
  const uint32_t page_size = GENERATE(1, 16);
  const uint32_t pages = 4096 / page_size;
  Scheduler s({.page_size = page_size, .pages = 2 * pages, .scheduler_pages = pages, .batch_invariant = true});
  const Call prefix{.mode = Mode::kAppendOnly, .data = s.draw(4000)};
  s.step({{1, 0, 4000}}, prefix);
  s.step({paged(2, 0, 4000, s.random().permutation(pages))}, prefix);
  for (const uint32_t tokens : {1, 3, 60}) {
    const Call call{.data = s.draw(tokens)};
    const Reply in_order = s.step({rewound(1, 4000, tokens)}, call);
    const Reply shuffled = s.step({{2, 4000, tokens}}, call);
    check_same_bits(shuffled.out + shuffled.lse, in_order.out + in_order.lse);
  }
}

TEST_CASE("A step has the same bits when merged with another name's", "[invariance][merge]") {
  Scheduler s({.head_dim = 128, .batch_invariant = true});
  Scheduler first(s, "first");
  Scheduler second(s, "second");
  const Rows others = first.fill_each({6000, 40});
  const Rows rows = second.fill_each({5000}, GENERATE(1U, 3U));
  const Call call{.data = second.draw(tokens_in(rows))};
  const Reply alone = second.step(rows, call);
  for (uint64_t round = 1; round <= 3; ++round) {
    {
      const Hold hold(s.engine());
      s.fill_ring();
      first.submit(others, {.group = 7, .options = {.softcap = 5}});
      second.submit(rows, call);
    }
    first.finish();
    const Reply merged = second.finish();
    check_same_bits(merged.out + merged.lse, alone.out + alone.lse);
    CHECK(s.engine().statistics().merged_steps == 2 * round);
  }
}

TEST_CASE("A row has the same bits in a step too large for one command's scratch", "[invariance][split]") {
  Scheduler s({.kv_heads = 1, .batch_invariant = true});
  s.fill(0, 6000);
  const Tokens token = s.draw(1, 64);
  const Call call{.mode = Mode::kAttendOnly, .group = 64, .data = token};
  const Reply alone = s.step({{0, 5999}}, call);

  // The rest of the step is forks of the same row, so the reference is not asked again.
  Rows rows;
  Call many = call;
  for (uint32_t fork = 1; fork <= 60; ++fork) {
    s.fork(0, {fork});
    rows.push_back({.sequence = fork, .position = 5999, .unchecked = true});
    if (fork > 1) many.data = many.data + token;
  }
  const Reply together = s.step(rows, many);
  for (uint32_t i = 0; i < 60; ++i) check_same_bits(results_of(together, rows, i, 1), alone.out + alone.lse);
}

}  // namespace
}  // namespace attnd::testing
