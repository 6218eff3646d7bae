// What must be true of any plan for a caller's pool. It runs the planner on the host, with a GPU's many blocks.
#include "attnd/runtime/plan/parallel/view_planner.h"

#include <map>
#include <set>

#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/abi/query.h"
#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using abi::Item;
using abi::Op;

class ViewStep {
 public:
  explicit ViewStep(parallel::Limits limits) : limits_(limits) {}

  // Returns the row's number. Its first `shared` tokens are in the pages of row `source`.
  uint32_t add(uint32_t position, uint32_t tokens, uint32_t source = 0, uint32_t shared = 0) {
    std::vector<uint32_t> table(divide_up(position + tokens, 1U << limits_.page_shift));
    for (uint32_t i = 0; i < table.size(); ++i)
      table[i] = i < shared >> limits_.page_shift ? tables_[source][i] : pages_++;
    tables_.push_back(table);
    lengths_.push_back(static_cast<int32_t>(position + tokens));
    starts_.push_back(starts_.back() + tokens);
    return tables_.size() - 1;
  }

  uint32_t position(uint32_t row) const { return lengths_[row] - (starts_[row + 1] - starts_[row]); }

  // Plans for limits that the step just meets, and follows the plan.
  void plan_and_check() {
    size_t width = 0;
    for (const auto& table : tables_) width = std::max(width, table.size());
    std::vector<uint32_t> flat(tables_.size() * width, abi::kNone);
    for (size_t r = 0; r < tables_.size(); ++r) std::ranges::copy(tables_[r], flat.data() + r * width);
    limits_.rows = tables_.size();
    limits_.tokens = std::max(starts_.back(), 1U);
    const parallel::Tables tables{flat.data(), width, limits_.rows, uint32_t(width), lengths_.data(), starts_.data()};

    const size_t bytes = parallel::Workspace::bytes(limits_, limits_.rows) + parallel::bytes_of_parts(limits_.parts());
    std::vector<Item> workspace(bytes / sizeof(Item) + 1, Item{.table = 0xDEAD});
    plan_.assign(limits_.plan_bytes() / sizeof(Item) + 1, Item{.op = Op::kUpload});
    abi::Fault fault = {};
    parallel::make_plan<parallel::SerialTeam>(limits_, tables, {reinterpret_cast<std::byte*>(workspace.data()), bytes},
                                              *reinterpret_cast<abi::PlanHeader*>(plan_.data()), fault);
    REQUIRE(fault.kind == abi::Fault::kNothing);
    REQUIRE(follow() == "");
  }

  const abi::PlanHeader& header() const { return *reinterpret_cast<const abi::PlanHeader*>(plan_.data()); }

  uint64_t tiles = 0;
  uint64_t most_tiles = 0;  // of a block

 private:
  struct Piece {
    uint32_t query;
    uint32_t begin;
    uint32_t end;
  };

  uint32_t query_at(const Item& item, uint32_t i) const {
    const auto word = [&](uint32_t index) { return reinterpret_cast<const uint32_t*>(plan_.data())[index]; };
    return abi::locate(item, i, limits_.group, limits_.kv_heads, word).index;
  }

  uint32_t row_of(uint32_t token) const { return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1; }

  bool write_partials(const Item& item, uint32_t i, Piece piece) {
    for (uint32_t index = item.partial + i; piece.begin < item.end; index += item.stride, piece.begin = piece.end) {
      if (item.cuts == abi::Cuts::kApart) piece.end = std::min(item.end, abi::piece_end(piece.begin));
      if (index >= limits_.partials() || !partials_.emplace(index, piece).second) return false;
    }
    return true;
  }

  bool append(const Item& item, uint32_t head) {
    bool is_first = true;
    for (uint32_t position = std::max(item.begin, item.position); position < item.end; ++position)
      is_first &= appended_.emplace(item.token + position - item.position, head).second;
    return is_first || (item.op == Op::kAttend && limits_.may_repeat_appends && limits_.splits_columns());
  }

  // Each returns the first rule that is broken.
  std::string conclude(const Piece& whole) {
    const uint32_t token = whole.query / (limits_.group * limits_.kv_heads);
    const uint32_t at = position(row_of(token)) + token - starts_[row_of(token)];
    if (whole.begin > limits_.window.first_seen(at) || whole.end <= at) return "a query misses some of its positions";
    return concluded_.insert(whole.query).second ? "" : "a query has two results";
  }

  std::string attend(const Item& item) {
    if (item.op != Op::kAttend || item.queries > limits_.item_queries || item.begin >= item.end)
      return "an item is malformed";
    if (item.cuts == abi::Cuts::kApart && item.begin != abi::piece_begin(item.begin)) return "a piece is cut in two";
    if (item.appends != (header().appends == 0 && item.end > item.position)) return "an item reads an unwritten token";
    if (item.appends && !append(item, item.head)) return "a token is appended twice";
    for (uint32_t i = 0; i < item.queries; ++i) {
      const Piece piece{query_at(item, i), item.begin, item.end};
      const uint32_t row = row_of(piece.query / (limits_.group * limits_.kv_heads));
      if (item.is_shared() && (item.end > position(row) || limits_.window.first_seen(lengths_[row] - 1) > item.begin)) {
        return "a shared item needs a mask";
      }
      const uint32_t entries = ((item.end - 1) >> limits_.page_shift) + 1;
      const bool is_new_row = i % limits_.group == 0 && row != item.table;
      if (is_new_row && !std::equal(tables_[row].data(), tables_[row].data() + entries, tables_[item.table].data())) {
        return "a query reads another row's pages";
      }
      if (item.partial == abi::kNone) {
        if (std::string broken = conclude(piece); !broken.empty()) return broken;
      } else if (!write_partials(item, i, piece)) {
        return "a partial result is outside scratch, or written twice";
      }
    }
    return "";
  }

  std::string merge(const Item& item) {
    for (uint32_t i = 0; i < item.queries; ++i) {
      Piece whole{query_at(item, i)};
      for (uint32_t p = 0; p < item.pieces; ++p) {
        const auto node = partials_.extract(item.partial + p * item.stride + i);
        if (!node || node.mapped().query != whole.query) return "a merge waits for a result that is not its own";
        if (p == 0) whole.begin = whole.end = node.mapped().begin;
        if (std::exchange(whole.end, node.mapped().end) != node.mapped().begin) return "pieces overlap, or leave a gap";
      }
      if (std::string broken = conclude(whole); !broken.empty()) return broken;
    }
    return "";
  }

  std::string follow() {
    const Item* items = plan_.data() + 1;
    for (uint32_t block = 0; block < limits_.blocks; ++block) {
      uint64_t load = 0;
      for (uint32_t i = block; i != abi::kNone && items[i].op != Op::kNothing; i = items[i].next) {
        if (i >= header().first_merge) return "the attend items overflow";
        if (std::string broken = attend(items[i]); !broken.empty()) return broken;
        load += ((items[i].end - 1) >> limits_.tile_shift) - (items[i].begin >> limits_.tile_shift) + 1;
      }
      tiles += load;
      most_tiles = std::max(most_tiles, load);
    }
    if (header().first_merge + header().merges > header().first_append) return "the merges overflow";
    for (const Item& item : std::span(items + header().first_merge, header().merges)) {
      if (std::string broken = merge(item); !broken.empty()) return broken;
    }
    if (abi::item_offset(header().first_append + header().appends) > header().highest_pages * sizeof(uint32_t)) {
      return "the appends overflow";
    }
    for (const Item& item : std::span(items + header().first_append, header().appends)) {
      for (uint32_t head = 0; head < limits_.kv_heads; ++head) {
        if (!append(item, head)) return "a token is appended twice";
      }
    }
    if (appended_.size() != size_t{starts_.back()} * limits_.kv_heads) return "a token is never appended";
    if (!partials_.empty()) return "a partial result is never merged";
    return concluded_.size() == starts_.back() * limits_.group * limits_.kv_heads ? "" : "a query has no result";
  }

  parallel::Limits limits_;
  std::vector<std::vector<uint32_t>> tables_;
  std::vector<int32_t> lengths_;
  std::vector<uint32_t> starts_ = {0};
  uint32_t pages_ = 0;

  std::vector<Item> plan_;
  std::map<uint32_t, Piece> partials_;
  std::set<uint32_t> concluded_;
  std::set<std::pair<uint32_t, uint32_t>> appended_;  // tokens and heads
};

constexpr parallel::Limits kLlama = {.kv_heads = 8, .group = 4, .page_shift = 4, .blocks = 132, .tile_shift = 7};

TEST_CASE("Random steps on a caller's pool give each query its positions once", "[parallel]") {
  const uint32_t seed = GENERATE(range(0U, 300U));
  CAPTURE(seed);
  reference::Random random(seed);
  const auto one_of = [&](std::initializer_list<uint32_t> values) {
    return values.begin()[random.between(0, values.size() - 1)];
  };
  ViewStep step(
      {.kv_heads = one_of({1, 2, 3}),
       .group = one_of({1, 4, 7, 16, 80}),
       .page_shift = one_of({0, 4, 4, 8}),
       .window = (one_of({0, 1}) == 0 ? abi::Window::sliding : abi::Window::chunked)(one_of({0, 0, 0, 100, 3000})),
       .blocks = one_of({1, 5, 132, 132}),
       .tile_shift = one_of({6, 7}),
       .batch_invariant = seed % 4 == 0,
       .may_repeat_appends = seed % 5 > 0,
       .item_queries = one_of({64, 128, 128})});
  const uint32_t rows = one_of({1, 3, 20, 70});
  const uint32_t most_tokens = one_of({1, 1, 4, rows > 3 ? 9U : 200U});
  for (uint32_t row = 0; row < rows; ++row) {
    const uint32_t source = random.between(0, std::max(row, 1U) - 1);
    const uint32_t whole = row == 0 || random.between(0, 5) == 0 ? 0 : step.position(source);
    const uint32_t shared = random.between(0, 1) == 0 ? whole : random.between(0, whole);
    step.add(shared + random.between(0, one_of({0, 40, 1500})), random.between(seed % 3 > 0, most_tokens), source,
             shared);
  }
  step.plan_and_check();
}

TEST_CASE("No block gets much more than its share of a caller's step", "[parallel]") {
  const auto [rows, position, tokens] = GENERATE(table<uint32_t, uint32_t, uint32_t>(
      {{1, 1023, 1}, {1, 131071, 1}, {8, 16383, 1}, {128, 1023, 1}, {1, 16384, 256}, {1, 16384, 1024}, {1, 0, 2048}}));
  ViewStep step(kLlama);
  for (uint32_t row = 0; row < rows; ++row) step.add(position, tokens);
  step.plan_and_check();
  CHECK(step.most_tiles <= step.tiles * 104 / 100 / 132 + 3);
  CHECK((step.header().appends == 0) == (tokens == 1));
}

TEST_CASE("The slices of a latent row's few tokens append them themselves, where a backend allows it", "[parallel]") {
  const bool may_repeat = GENERATE(false, true);
  const uint32_t tokens = GENERATE(1, 4, 5);
  ViewStep step({.kv_heads = 1,
                 .group = 128,
                 .page_shift = 6,
                 .blocks = 132,
                 .tile_shift = 6,
                 .may_repeat_appends = may_repeat,
                 .item_queries = 64});
  for (uint32_t row = 0; row < 8; ++row) step.add(8190, tokens);
  step.plan_and_check();
  CHECK((step.header().appends == 0) == (may_repeat && tokens <= 4));
}

TEST_CASE("Nested prefixes are each read once, in whatever order their rows come", "[parallel]") {
  ViewStep step(kLlama);
  const uint32_t first = step.add(1024 + 4096, 1);
  const uint32_t second = step.add(1024 + 4096, 1, first, 1024);
  for (uint32_t sample = 1; sample < 16; ++sample) {
    step.add(100, 1);
    for (const uint32_t prompt : {first, second}) step.add(1024 + 4096, 1, prompt, 1024 + 4096);
  }
  step.plan_and_check();
  CHECK(step.tiles == 8 * ((1024 + 2 * 4096) / 128 + 32 + 15));
}

TEST_CASE("An invariant step that would need too much scratch still has a plan", "[parallel][invariance]") {
  const auto [rows, shared, own, tokens] = GENERATE(table<uint32_t, uint32_t, uint32_t, uint32_t>(
      {{1, 0, 1 << 20, 256}, {32, 1 << 16, 1 << 20, 1}, {1, 0, 1 << 30, 4}}));
  ViewStep step({.kv_heads = 8, .group = 4, .page_shift = 8, .blocks = 132, .tile_shift = 7, .batch_invariant = true});
  for (uint32_t row = 0; row < rows; ++row) step.add(shared + own, tokens, 0, row > 0 ? shared : 0);
  step.plan_and_check();
}

TEST_CASE("Appends go first if a row reads or writes a page that another writes", "[parallel]") {
  const auto [shared, position, goes_first] =
      GENERATE(table<uint32_t, uint32_t, bool>({{32, 60, false}, {48, 60, true}, {48, 41, true}}));
  ViewStep step(kLlama);
  step.add(position, 1, step.add(40, 1), shared);
  step.plan_and_check();
  CHECK((step.header().appends > 0) == goes_first);
}

}  // namespace
}  // namespace attnd::testing
