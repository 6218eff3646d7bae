// Several new tokens a row.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

TEST_CASE("A chunk is causal from its own position", "[extend][literal]") {
  Scheduler s({.page_size = 2});
  check_close(s.mean({{1, 0, 3}}, {2, 4, 9}), {2, 3, 5});
  check_close(s.mean({{1, 3, 2}}, {1, 14}), {4, 6});
}

TEST_CASE("A prompt is sent whole and in chunks", "[extend][short]") {
  Scheduler s({.head_dim = 128});
  s.step({{1, 0, 200}});
  s.step({{1, 200, 70}, {2, 0, 5}});
}

TEST_CASE("Rows have either side of 64 and of 128 queries", "[extend][gqa]") {
  Scheduler s({.head_dim = GENERATE(64U, 128U, 256U)});
  s.fill(1, 150);
  for (const uint32_t group : {1, 3, 4, 7, 16, 71, 128}) {
    for (const uint32_t queries : {16, 64, 128, 192, 256}) {
      const uint32_t most = std::max(queries / group, 2U);
      for (const uint32_t tokens : {most - 1, most, most + 1}) s.step({rewound(1, 150, tokens)}, {.group = group});
    }
  }
}

TEST_CASE("New tokens straddle pages and tiles", "[extend][lengths]") {
  Scheduler s({.head_dim = GENERATE(128U, 256U), .dtype = GENERATE(kBF16, kFP8), .page_size = GENERATE(1U, 16U)});
  Rows rows = s.fill_each({0, 15, 61, 63, 64, 121, 127, 128, 255});
  for (const uint32_t tokens : {2, 3, 8, 16, 17, 65, 129}) {
    for (TestRow& row : rows) row.tokens = tokens;
    s.step(rows, {.group = tokens > 17 ? 1U : 4U});
  }
  s.check_cache();
}

TEST_CASE("Chunks after a long prefix are split and merged", "[extend][split]") {
  Scheduler s({.kv_heads = GENERATE(1U, 4U), .head_dim = GENERATE(128U, 256U)});
  s.fill(1, 4093);
  for (const uint32_t tokens : {2, 5, 16, 17, 32, 33, 200}) s.step({rewound(1, 4093, tokens)});
  s.step({rewound(1, 4093, 40)}, {.options = {.scale = 1e-3F}});
}

TEST_CASE("A long prompt is one row", "[extend]") {
  Scheduler s({.head_dim = GENERATE(64U, 128U, 256U)});
  s.step({{1, 0, 2100}}, {.group = 3});
  s.step({{1, 2100}});
}

TEST_CASE("Ragged rows extend over token-level tables", "[extend][scheduler-pages]") {
  Scheduler s({.kv_heads = 4, .head_dim = 128, .dtype = kF16, .page_size = 1, .pages = 4000, .scheduler_pages = 4000});
  const Pages order = s.random().permutation(4000);
  auto next = order.begin();
  Rows rows = {{0, 0, 290}, {1, 1, 127}, {2, 650, 1}, {3, 1025, 511}, {4, 129, 3}, {5, 64, 64}};
  for (TestRow& row : rows) {
    row.pages = Pages(next, next + row.position + row.tokens);
    next += row.position + row.tokens;
    s.fill(row.sequence, row.position, 0, row.pages);
  }
  s.step(rows, {.group = 3});
}

TEST_CASE("Decode, draft and prompt rows share a step", "[extend][decode]") {
  Scheduler s({.head_dim = 128, .dtype = GENERATE(kBF16, kF16, kFP8)});
  Rows rows = s.fill_each({3000, 0, 500, 17, 0, 1000, 2047, 128});
  const uint32_t tokens[] = {1, 300, 4, 1, 1, 90, 8, 2};
  for (TestRow& row : rows) row.tokens = tokens[row.sequence];
  s.step(rows);
  s.check_cache();
}

TEST_CASE("Rejected draft tokens leave no trace", "[extend][rewind][nan]") {
  Scheduler s;
  s.fill(1, 125);
  const Values nan = s.uniform(Values(6, NAN));
  s.step({{1, 125, 6}}, {.mode = Mode::kAppendOnly, .data = {.k = nan, .v = nan}});
  s.step({rewound(1, 125, 2)});
  s.step({{1, 127}});
  CHECK(s.lengths() == Lengths{{1, {128}}});
}

}  // namespace
}  // namespace attnd::testing
