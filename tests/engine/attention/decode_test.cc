// One new token a row.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

TEST_CASE("A first token attends to itself alone", "[decode][short]") {
  Scheduler s({.head_dim = 128});
  check_close(s.mean({{1, 0}}, {3}), {3});
  s.step({{2, 0}});
}

TEST_CASE("A sequence grows a token at a time", "[decode]") {
  Scheduler s({.head_dim = 128});
  for (uint32_t position = 0; position < 270; ++position) s.step({{1, position}});
  s.check_cache();
}

TEST_CASE("Decode at lengths either side of a page and of a tile", "[decode][lengths]") {
  Scheduler s({.head_dim = GENERATE(64U, 128U, 256U)});
  const Rows rows = s.fill_each({0, 1, 6, 7, 8, 14, 15, 16, 62, 63, 64, 126, 127, 128, 254, 255, 256, 383, 384, 1100});
  for (const TestRow& row : rows) s.step({row});
  s.step(rows);
}

TEST_CASE("Every GQA ratio decodes", "[decode][gqa]") {
  const auto [kv_heads, group] = GENERATE(table<uint32_t, uint32_t>({{1, 1},
                                                                     {2, 2},
                                                                     {3, 3},
                                                                     {4, 7},
                                                                     {2, 8},
                                                                     {2, 9},
                                                                     {8, 16},
                                                                     {2, 17},
                                                                     {1, 32},
                                                                     {1, 63},
                                                                     {2, 64},
                                                                     {1, 65},
                                                                     {1, 71},
                                                                     {2, 128},
                                                                     {1, 129},
                                                                     {1, 256},
                                                                     {8, 32},
                                                                     {32, 1},
                                                                     {256, 1}}));
  Scheduler s({.kv_heads = kv_heads, .pages = 128});
  Rows rows = s.fill_each({0, 1, 15, 16, 17, 127, 128, kv_heads > 8 ? 200U : 1400U});
  for (int round = 0; round < 2; ++round) {
    s.step(rows, {.group = group});
    for (TestRow& row : rows) ++row.position;
  }
}

TEST_CASE("A long row is split and merged", "[decode][split][short]") {
  Scheduler s({.head_dim = 128});
  s.fill(1, 3000);
  s.step({{1, 3000}});
  s.step({{1, 3001}, {2, 0}});
}

TEST_CASE("Long rows are split whatever the heads", "[decode][split]") {
  const auto [kv_heads, group, head_dim] = GENERATE(table<uint32_t, uint32_t, uint32_t>(
      {{1, 1, 128}, {1, 32, 128}, {1, 71, 64}, {1, 256, 64}, {8, 4, 64}, {3, 5, 256}}));
  Scheduler s({.kv_heads = kv_heads, .head_dim = head_dim, .pages = 2048});
  const Rows rows = s.fill_each({kv_heads == 1 ? 20000U : 6000U, 3, 2047, 2048});
  s.step({rows[0]}, {.group = group});
  s.step(rows, {.group = group});
  // Under nearly equal scores, every piece of a row counts.
  s.step(rows, {.group = group, .options = {.scale = 1e-3F}});
}

TEST_CASE("One long row shares a step with many short ones", "[decode][split]") {
  Scheduler s({.pages = 2048});
  std::vector<uint32_t> lengths(64, 100);
  lengths[20] = 20000;
  s.step(s.fill_each(lengths));
}

TEST_CASE("Layers are independent, and share their pages", "[decode][layers]") {
  constexpr SequenceId kLastId = ~SequenceId{0};
  Scheduler s({.layers = 3});
  for (uint32_t position = 0; position < 18; ++position) {
    for (const uint32_t layer : {1, 2, 0}) s.step({{kLastId, position}, {0, position}}, {.layer = layer});
  }
  CHECK(s.step({{0, 18}}, {.layer = 1}).free_pages == 1024 - 4);
  CHECK(s.lengths() == Lengths{{0, {18, 19, 18}}, {kLastId, {18, 18, 18}}});
  s.check_cache();
}

TEST_CASE("Padding rows and empty steps do nothing", "[decode][empty]") {
  Scheduler s;
  s.fill(1, 4);
  const TestRow padding{.sequence = 1, .tokens = 0};
  s.step({padding, {2, 0}, padding, padding, {1, 4}, {.sequence = 3, .tokens = 0}});
  for (const Mode mode : {Mode::kBoth, Mode::kAppendOnly, Mode::kAttendOnly}) {
    CHECK(s.step({}, {.mode = mode}).free_pages == 1022);
    CHECK(s.step({padding}, {.mode = mode}).out.empty());
  }
  s.read(1, 0, 5, 0);
  s.step({{1, 5}});
  CHECK(s.lengths() == Lengths{{1, {6}}, {2, {1}}});
}

TEST_CASE("Attending alone sees nothing past its position, and appends nothing", "[decode][attend-only]") {
  Scheduler s;
  s.fill(1, 3000);
  for (const uint32_t position : {0, 15, 16, 127, 128, 2500, 2999})
    s.step({{1, position}}, {.mode = Mode::kAttendOnly});
  s.step({{1, 100, 200}}, {.mode = Mode::kAttendOnly});
  CHECK(s.lengths() == Lengths{{1, {3000}}});
}

TEST_CASE("A rewritten slot is never read stale", "[decode][rewind]") {
  Scheduler s({.page_size = GENERATE(1U, 16U)});
  const Rows rows = s.fill_each({37});
  for (int round = 0; round < 100; ++round) {
    s.step(rows);
    s.step({{0, 37}}, {.mode = Mode::kAttendOnly});
  }
}

TEST_CASE("A reused page's old NaN has no effect", "[decode][nan]") {
  Scheduler s({.dtype = GENERATE(kBF16, kFP8), .page_size = 128, .pages = 1});
  const Values nan = s.uniform(Values(128, NAN));
  s.step({{1, 0, 128}}, {.mode = Mode::kAppendOnly, .data = {.k = nan, .v = nan}});
  s.release({1});
  check_close(s.mean({{2, 0}}, {5}), {5});
  s.step({{2, 1, 70}});
}

TEST_CASE("NaN and infinity stay in their rows", "[decode][extend][nan]") {
  const float bad = GENERATE(NAN, INFINITY);
  Scheduler s({.dtype = GENERATE(kBF16, kF16)});
  for (const uint32_t tokens : {1, 3, 40}) {
    Rows rows = s.fill_each({130, 2000, 5}, tokens);
    rows[1].unchecked = true;
    const Values spoilt = s.uniform(Values(tokens, bad));
    const Tokens middle{s.uniform(Values(tokens, bad), 4), spoilt, spoilt};
    s.step(rows, {.data = s.draw(tokens) + middle + s.draw(tokens)});
    // Nor do they linger in scratch or in shared memory.
    s.step({rewound(1, 1990, tokens > 1 ? 2U : 1U), rows[2]});
    s.release({0, 1, 2});
  }
}

}  // namespace
}  // namespace attnd::testing
