// Each limit can be reached, and not passed.
#include <numeric>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

Rows first_tokens(uint32_t count) {
  Rows rows;
  for (uint32_t i = 0; i < count; ++i) rows.push_back({i, 0});
  return rows;
}

TEST_CASE("A step may have 1,024 rows", "[limits]") {
  Scheduler s({.pages = 2048});
  CHECK(s.refusal(first_tokens(1025)) == "over-limit");
  Rows rows = first_tokens(1024);
  s.step(rows);
  for (TestRow& row : rows) row = {row.sequence, 1, s.random().between(1, 20)};
  s.step(rows, {.group = 1});
}

TEST_CASE("A step may have 65,536 tokens", "[limits][large]") {
  Scheduler s({.kv_heads = 1, .head_dim = 32, .pages = 4097});
  const Call call{.group = 2, .options = {.window = on_gpu() ? 0U : 100U}};
  CHECK(s.refusal({{1, 0, 65536}, {2, 0}}, call) == "over-limit");
  s.step({{1, 0, 65536}}, call);
}

TEST_CASE("A sequence may have 1,048,576 tokens", "[limits][split][large]") {
  constexpr uint32_t kContext = 1 << 20;
  const auto [page_size, dtype] = GENERATE(table<uint32_t, DType>({{1, DType::kBF16}, {256, DType::kFP8}}));
  const uint32_t pages = 4096 / page_size;
  Scheduler s(
      {.kv_heads = 1, .head_dim = 8, .dtype = dtype, .page_size = page_size, .pages = pages, .scheduler_pages = pages});
  s.fill(1, 4096, 0, s.random().permutation(pages));
  Pages table(kContext / page_size);
  for (PageId& page : table) page = s.random().between(1, pages - 1);
  table.back() = 0;

  s.step({paged(2, kContext - 1, 1, table)});
  s.step({{2, kContext - 1}}, {.options = {.scale = 0.05F, .inv_freq = frequencies(4)}});
  CHECK(s.refusal({paged(2, kContext, 1, {0}, table.size())}) == "over-limit");
  CHECK(s.refusal({{2, ~0U, 2}}) == "over-limit");
}

TEST_CASE("There may be 16,384 sequences", "[limits][fork]") {
  Scheduler s({.pages = 4});
  s.fill(0, 5);
  std::vector<SequenceId> targets(16383);
  std::iota(targets.begin(), targets.end(), 1);
  s.fork(0, targets);
  CHECK(s.refusal({{20000, 0}}) == "no-slots");
  s.step({{16383, 5}, {0, 5}});
}

TEST_CASE("A step stays within the limits on heads and bytes", "[limits]") {
  Scheduler s({.limits = {.q_heads = 8, .message_bytes = 4096}});
  CHECK(s.refusal({{1, 0}}, {.group = 5}) == "over-limit");
  // Without q, a token takes 512 bytes going in, and 1,024 coming back as F32.
  CHECK(s.refusal({{1, 0, 9}}, {.mode = Mode::kAppendOnly, .skip_read_back = true}) == "over-limit");
  CHECK(s.refusal({{1, 0, 5}}, {.mode = Mode::kAppendOnly}) == "over-limit");
  s.step({{1, 0, 8}}, {.mode = Mode::kAppendOnly, .skip_read_back = true});
  CHECK(outcome(s.engine().read_cache(s.handle(), {.sequence = 1, .tokens = 5})) == "over-limit");
  s.read(1, 0, 0, 4);
  s.step({{1, 8}});
}

TEST_CASE("Names, sequences and table entries run out, and come back", "[limits]") {
  Scheduler s({.scheduler_pages = 8, .limits = {.sequences = 3, .names = 2, .table_entries = 6}});
  Scheduler other(s, "other");
  CHECK(outcome(s.engine().open("third")) == "no-slots");
  CHECK(other.reopen().resumed);

  s.fill(1, 48);
  other.step({paged(1, 0, 1, {0, 1})});
  CHECK(outcome(s.engine().fork(s.handle(), 1, std::vector<SequenceId>{2})) == "no-slots");
  CHECK(s.refusal({{1, 48, 17}}) == "no-slots");
  CHECK(other.refusal({paged(1, 1, 1, {2, 3}, 2)}) == "no-slots");
  s.step({{2, 0}});
  s.step({rewound(1, 0)});
  CHECK(s.refusal({{3, 0}}) == "no-slots");

  s.engine().close(other.handle()).value();
  s.step({{3, 0, 64}});
  CHECK(outcome(s.engine().open("third")) == "accepted");
}

}  // namespace
}  // namespace attnd::testing
