// What must be true of any plan, however the planner is tuned. The rules are in plan_replay.cc.
#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <numeric>

#include "attnd/kernels/abi/cuts.h"
#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"
#include "attnd/tests/unit/plan_replay.h"

namespace attnd::testing {
namespace {

using abi::Geometry;
using abi::Item;
using abi::Op;
using reference::Random;

constexpr uint32_t kPages = 1 << 24;
const std::vector<Geometry> kGeometries = {{132, 128}, {132, 64}, {5, 64, 4}, {1, 64, 4}, {132, 32, 128, 64}};

PlannerConfig config_of(Geometry geometry, bool batch_invariant, uint32_t kv_heads, uint32_t page_size) {
  const uint32_t page_shift = std::countr_zero(page_size);
  return {geometry, {7, kPages, kv_heads, 128, page_shift, DType::kBF16}, batch_invariant};
}

// Steps to be planned together. Each row gets a sequence of its own.
class Steps {
 public:
  explicit Steps(const PlannerConfig& config)
      : config_(config), shapes_({.page_size = config.layout.page_size(), .scheduler_pages = kPages}) {}

  struct Ancestor {
    size_t row;
    uint32_t tokens;  // the pages that these fill are in both rows' tables, as far as both go
  };

  void add(Work work, std::vector<Row> rows, const std::map<size_t, Ancestor>& ancestors = {}) {
    for (size_t i = 0; i < rows.size(); ++i) {
      Row& row = rows[i];
      row.sequence = sequences_.size();
      Table& table = sequences_[row.sequence].tables.emplace_back();
      table.version = row.sequence;
      std::vector<PageId> pages(((row.position + row.tokens - 1) >> config_.layout.page_shift) + 1);
      for (PageId& page : pages) page = pages_taken_++ * 40503 % kPages;  // odd, so none repeats
      table.pages.write(0, pages);
      if (!ancestors.contains(i)) continue;
      const Row& ancestor = rows[ancestors.at(i).row];
      const uint32_t common = std::min({ancestors.at(i).tokens, ancestor.position, row.position});
      table.pages.write(0, sequences_[ancestor.sequence].tables[0].held().first(common >> config_.layout.page_shift));
    }
    steps_.push_back(owned_.emplace_back(shapes_.shape_of(work, rows, sequences_, false)).get());
  }

  void repeat_last() { steps_.push_back(steps_.back()); }

  std::vector<Plan> plan() const { return plan_steps(steps_, config_); }
  Derivations replay(const std::vector<Plan>& plans) const { return testing::replay(steps_, plans, config_); }

 private:
  PlannerConfig config_;
  ShapeCache shapes_;
  SequenceTable sequences_;
  uint32_t pages_taken_ = 0;
  std::vector<std::shared_ptr<StepShape>> owned_;
  std::vector<const StepShape*> steps_;
};

// From 1 to 2^bits, with each order of magnitude as likely as another.
uint32_t any_size(Random& random, uint32_t bits) { return random.between(1, 1U << random.between(0, bits)); }

PlannerConfig any_config(Random& random, Geometry geometry, bool batch_invariant) {
  const uint32_t kv_heads = any_size(random, 3);
  return config_of(geometry, batch_invariant, kv_heads, 1U << random.between(0, 8));
}

Work any_attention(Random& random) {
  return {.appends = random.between(0, 3) > 0,
          .group = any_size(random, 5),
          .window = (random.between(0, 2) == 0 ? abi::Window::chunked : abi::Window::sliding)(
              random.between(0, 2) == 0 ? any_size(random, 13) : 0)};
}

std::vector<Row> any_rows(Random& random, uint32_t count_bits) {
  const uint32_t token_bits = random.between(0, 1) * random.between(1, 8);  // half of the steps only decode
  std::vector<Row> rows(any_size(random, count_bits));
  for (Row& row : rows) {
    row = {.position = any_size(random, 16) - 1, .tokens = any_size(random, token_bits)};
    if (random.between(0, 3) == 0) row.rope_position = random.between(0, 1 << 20);
  }
  return rows;
}

using Ancestors = std::map<size_t, Steps::Ancestor>;

// Makes most rows forks of an earlier one, and some of those as long as it is.
Ancestors any_ancestors(Random& random, std::vector<Row>& rows) {
  Ancestors ancestors;
  for (uint32_t i = 1; i < rows.size(); ++i) {
    if (random.between(0, 7) == 0) continue;
    const uint32_t ancestor = random.between(0, i - 1);
    if (random.between(0, 2) > 0) rows[i].position = rows[ancestor].position;
    ancestors[i] = {ancestor, random.between(0, 1) == 0 ? ~0U : random.between(0, rows[i].position)};
  }
  return ancestors;
}

uint64_t positions_read(const std::vector<Plan>& plans) {
  uint64_t positions = 0;
  for (const Plan& plan : plans) {
    for (const Item& item : plan.items) positions += item.op == Op::kAttend ? item.end - item.begin : 0;
  }
  return positions;
}

TEST_CASE("Plans do each part of random steps exactly once", "[planner]") {
  const Geometry geometry = GENERATE(from_range(kGeometries));
  const bool batch_invariant = GENERATE(false, true);
  size_t split_steps = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    CAPTURE(geometry.blocks, geometry.tile_tokens, batch_invariant, seed);
    Random random(seed);
    Steps steps(any_config(random, geometry, batch_invariant));
    for (uint32_t count = any_size(random, 2); count > 0; --count) {
      const Work work = random.between(0, 5) == 0 ? Work{.appends = random.between(0, 1) == 1} : any_attention(random);
      steps.add(work, any_rows(random, 5));
    }
    Derivations derivations;
    REQUIRE_NOTHROW(derivations = steps.replay(steps.plan()));
    split_steps += std::ranges::any_of(derivations[0], [](const Derivation& one) { return one.pieces.size() > 1; });
  }
  if (geometry.blocks > 1) CHECK(split_steps > 0);  // or else the rules on merges went untested
}

TEST_CASE("Plans hold at the limits of a step", "[planner]") {
  struct Extreme {
    const char* name;
    uint32_t kv_heads;
    uint32_t page_size;
    uint32_t group;
    std::vector<Row> rows;
  };
  const std::vector<Extreme> extremes = {
      {"the longest context, in one K/V head", 1, 16, 256, {{.position = (1 << 20) - 1}}},
      {"the most rows", 8, 16, 4, std::vector<Row>(1024, {.position = 4095})},
      {"the most tokens", 1, 16, 2, {{.position = 100000, .tokens = 65536}}},
      {"more table entries than the arena holds", 1, 1, 4, std::vector<Row>(9, {.position = (1 << 20) - 1})},
      {"more split rows than scratch holds", 1, 256, 64, std::vector<Row>(40, {.position = 200000, .tokens = 2})},
  };
  for (const Extreme& extreme : extremes) {
    for (const bool batch_invariant : {false, true}) {
      CAPTURE(extreme.name, batch_invariant);
      Steps steps(config_of(kGeometries[0], batch_invariant, extreme.kv_heads, extreme.page_size));
      steps.add({.appends = true, .group = extreme.group}, extreme.rows);
      CHECK_NOTHROW(steps.replay(steps.plan()));
    }
  }
}

TEST_CASE("A row whose cost does not fit in 32 bits is planned a token at a time", "[planner]") {
  Steps steps(config_of({5, 64, 4}, false, 4, 256));
  steps.add({.appends = true, .group = 128}, {{.position = (1 << 30) - 3, .tokens = 3}});
  const std::vector<Plan> plans = steps.plan();
  CHECK_NOTHROW(steps.replay(plans));
  CHECK(std::ranges::count(plans, true, &Plan::attends) == 3);
}

TEST_CASE("No block gets much more than its share of the work", "[planner]") {
  std::vector<Row> long_and_short(64, {.position = 511});
  long_and_short[5].position = 65535;
  std::vector<Row> mixed(30, {.position = 4000});
  mixed.push_back({.position = 2000, .tokens = 512});
  const std::vector<Row> prefill = {{.tokens = 4096}};
  const std::vector<Row> rows = GENERATE_COPY(long_and_short, mixed, prefill);
  const Geometry geometry = GENERATE(Geometry{132, 128}, Geometry{16, 64, 4});
  const bool batch_invariant = GENERATE(false, true);
  CAPTURE(rows.size(), geometry.blocks, batch_invariant);
  Steps steps(config_of(geometry, batch_invariant, 8, 16));
  steps.add({.group = 4}, rows);

  const Plan plan = steps.plan().at(0);
  std::vector<uint64_t> loads(geometry.blocks);
  for (uint32_t block = 0; block < geometry.blocks; ++block) {
    for (uint32_t i = block; i != abi::kNone; i = plan.items[i].next) {
      const Item& item = plan.items[i];
      loads[block] +=
          divide_up(item.end - item.begin, geometry.tile_tokens) * divide_up(item.queries, geometry.hidden_queries);
    }
  }
  // Under batch invariance, a block takes whole pieces.
  const uint32_t last = std::ranges::max(rows, {}, &Row::position).position;
  const uint64_t piece = batch_invariant ? (abi::piece_end(last) - abi::piece_begin(last)) / geometry.tile_tokens : 0;
  CHECK((std::ranges::max(loads) - piece) * geometry.blocks <= std::reduce(loads.begin(), loads.end()) * 11 / 10);
  if (rows.size() == 1) CHECK(std::ranges::count(plan.items, Op::kMerge, &Item::op) == 0);
}

TEST_CASE("Under batch invariance a token is cut the same way in any step, on any backend", "[planner][invariance]") {
  const Geometry geometry = GENERATE(from_range(kGeometries));
  size_t cut_rows = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    CAPTURE(geometry.blocks, geometry.tile_tokens, seed);
    Random random(seed);
    const PlannerConfig config = any_config(random, geometry, true);
    const Work work = any_attention(random);
    const Row row = any_rows(random, 0)[0];
    Steps alone(config_of(kGeometries[0], true, config.layout.kv_heads, 16));
    alone.add(work, {{.position = row.position + row.tokens - 1}});
    const std::vector<Derivation> expected = alone.replay(alone.plan())[0];
    cut_rows += expected.back().pieces.size() > 1;

    Steps company(config);
    const Work other_work = any_attention(random);
    company.add(other_work, any_rows(random, 3));
    std::vector<Row> rows = any_rows(random, 4);
    rows.push_back(row);
    company.add(work, rows);
    const std::vector<Derivation> all = company.replay(company.plan())[1];
    REQUIRE(std::ranges::equal(std::span(all).last(expected.size()), expected));
  }
  CHECK(cut_rows > 20);
}

TEST_CASE("Pieces are numbered in order, and end on tiles", "[planner][invariance]") {
  uint32_t number = 0;
  for (uint32_t begin = 0; begin < 1U << 31; begin = abi::piece_end(begin), ++number) {
    const uint32_t last = abi::piece_end(begin) - 1;
    CHECK((abi::piece_number(begin) == number && abi::piece_number(last) == number));
    CHECK((abi::piece_begin(last) == begin && begin % 512 == 0));
  }
  CHECK(abi::pieces_in(0, 131072) == 57);
}

TEST_CASE("Under batch invariance, samples of any lengths read their prompt once", "[planner][invariance]") {
  const uint32_t prompt = GENERATE(4096, 16384);
  Ancestors ancestors;
  std::vector<Row> rows;
  uint64_t own = 0;
  for (uint32_t row = 0; row < 16; ++row) {
    if (row > 0) ancestors[row] = {0, prompt};
    rows.push_back({.position = prompt + 150 * row, .tokens = 1 + row % 2});
    own += 150 * row + rows.back().tokens;
  }
  Steps steps(config_of(kGeometries[0], true, 8, 16));
  steps.add({.appends = true, .group = 4}, rows, ancestors);
  CHECK_NOTHROW(steps.replay(steps.plan()));
  CHECK(positions_read(steps.plan()) == 8 * (prompt + own));
}

TEST_CASE("Plans of random prefix trees do each part once, and cut as if unshared when invariant",
          "[planner][sharing]") {
  const Geometry geometry = GENERATE(from_range(kGeometries));
  const bool batch_invariant = GENERATE(false, true);
  size_t cheaper_steps = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    CAPTURE(geometry.blocks, geometry.tile_tokens, batch_invariant, seed);
    Random random(seed);
    const PlannerConfig config = any_config(random, geometry, batch_invariant);
    const Work work = any_attention(random);
    std::vector<Row> rows = any_rows(random, 7);
    const Ancestors ancestors = any_ancestors(random, rows);
    Steps shared(config);
    shared.add(work, rows, ancestors);
    Steps unshared(config);
    unshared.add(work, rows);

    const std::vector<Plan> plans = shared.plan();
    Derivations derivations;
    REQUIRE_NOTHROW(derivations = shared.replay(plans));
    if (batch_invariant) REQUIRE((derivations == unshared.replay(unshared.plan())));
    cheaper_steps += positions_read(plans) < positions_read(unshared.plan());
  }
  CHECK(cheaper_steps > 0);
}

TEST_CASE("Nested prefixes are each read once", "[planner][sharing]") {
  // A system prompt of 1,024 tokens, two questions of 2,048, and 8 answers of 100 to each, interleaved.
  Ancestors ancestors = {{1, {0, 1024}}};
  for (size_t row = 2; row < 16; ++row) ancestors[row] = {row % 2, 3072};
  Steps steps(config_of(kGeometries[0], false, 8, GENERATE(1, 16, 256)));
  steps.add({.appends = true, .group = 4}, std::vector<Row>(16, {.position = 3171}), ancestors);
  CHECK_NOTHROW(steps.replay(steps.plan()));
  CHECK(positions_read(steps.plan()) == 8 * (1024 + 2 * 2048 + 16 * 100));
}

TEST_CASE("Rows share only within a step, and what all their windows cover", "[planner][sharing]") {
  Steps steps(config_of(kGeometries[0], false, 1, 16));
  const std::vector<Row> rows = {{.position = 4099}, {.position = 4100}, {.position = 4099}};
  steps.add({.group = 4, .window = abi::Window::sliding(1000)}, rows, {{1, {0, 4096}}, {2, {0, 4096}}});
  steps.repeat_last();
  CHECK_NOTHROW(steps.replay(steps.plan()));
  CHECK(positions_read(steps.plan()) == 2 * (1000 + 1000 + 4));
}

TEST_CASE("Prefix trees hold at the limits of a step", "[planner][sharing]") {
  const auto [rows, position, page_size, group] = GENERATE(table<size_t, uint32_t, uint32_t, uint32_t>(
      {{1024, 4095, 16, 4}, {1024, 40000, 256, 1}, {12, (1 << 20) - 1, 1, 4}}));
  const bool is_staircase = GENERATE(false, true);  // each row leaves the last one's pages later than that one did
  Ancestors ancestors;
  for (size_t row = 1; row < rows; ++row) {
    ancestors[row] = {row - 1, is_staircase ? static_cast<uint32_t>(position / 8 + row % 128 * 256) : position};
  }
  for (const Geometry& geometry : {kGeometries[0], kGeometries[3]}) {
    for (const bool batch_invariant : {false, true}) {
      CAPTURE(rows, position, is_staircase, geometry.blocks, batch_invariant);
      Steps steps(config_of(geometry, batch_invariant, 2, page_size));
      steps.add({.appends = true, .group = group}, std::vector<Row>(rows, {.position = position}), ancestors);
      CHECK_NOTHROW(steps.replay(steps.plan()));
    }
  }
}

TEST_CASE("Page copies reach every layer of every page once", "[planner]") {
  const Geometry geometry = GENERATE(from_range(kGeometries));
  const uint32_t count = GENERATE(1, 3, 1000);
  const PlannerConfig config = config_of(geometry, false, 2, GENERATE(1, 16));
  std::vector<PageCopy> copies;
  std::map<std::array<uint32_t, 3>, int> expected;
  for (uint32_t i = 0; i < count; ++i) {
    copies.push_back({i / 2, 5000 + i});
    for (uint32_t layer = 0; layer < config.layout.layers; ++layer) expected[{i / 2, 5000 + i, layer}] = 1;
  }

  std::map<std::array<uint32_t, 3>, int> copied;
  for (const Plan& plan : plan_copies(copies, config)) {
    CHECK(plan.touches_every_layer);
    for (const Item& item : plan.items) {
      for (uint32_t layer = item.begin; item.op == Op::kCopyPage && layer < item.end; ++layer) {
        ++copied[{page_at(plan, item, 0), page_at(plan, item, 1), layer}];
      }
    }
  }
  CHECK((copied == expected));
}

TEST_CASE("The replay notices a plan that is wrong in one field", "[planner]") {
  Steps steps(config_of(kGeometries[0], false, 1, 16));
  steps.add({.appends = true, .group = 4}, {{.position = 100000}});
  REQUIRE_NOTHROW(steps.replay(steps.plan()));

  const auto damaged = [&](Op op, const std::function<void(Item&)>& damage) {
    std::vector<Plan> plans = steps.plan();
    const auto item = std::ranges::find(plans.back().items, op, &Item::op);
    REQUIRE(item != plans.back().items.end());
    damage(*item);
    return plans;
  };
  CHECK_THROWS_AS(steps.replay(damaged(Op::kAttend, [](Item& item) { ++item.begin; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kAttend, [](Item& item) { ++item.end; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kAttend, [](Item& item) { ++item.table; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kAttend, [](Item& item) { ++item.partial; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kAttend, [](Item& item) { item.next = 0; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kMerge, [](Item& item) { --item.pieces; })), std::logic_error);
  CHECK_THROWS_AS(steps.replay(damaged(Op::kMerge, [](Item& item) { ++item.stride; })), std::logic_error);
}

}  // namespace
}  // namespace attnd::testing
