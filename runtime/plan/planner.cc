#include "attnd/runtime/plan/planner.h"

#include <algorithm>

#include "attnd/common/rounding.h"
#include "attnd/runtime/plan/load_balance.h"
#include "attnd/runtime/plan/plan_builder.h"
#include "attnd/runtime/plan/shared_prefix.h"

namespace attnd {
namespace {

using abi::Item;
using abi::Op;

// An append, a read or a page copy is cut no finer than this.
constexpr uint64_t kLeastTransferBytes = 4096;
constexpr uint64_t kMostTransferBytes = 1 << 20;

// Gathers attend items until a command can take no more, and then assigns them.
class AttentionPlanner {
 public:
  AttentionPlanner(const PlannerConfig& config, PlanBuilder& builder) : config_(config), builder_(builder) {}

  void add(const StepShape& step, uint8_t number) {
    const Item blank{.op = Op::kAttend, .appends = step.appends_inline, .step = number};
    std::vector<bool> in_tree(step.rows.size());
    for (const PrefixTree& tree : find_shared_prefixes(step, config_)) {
      add_tree(blank, step.work, tree);
      for (const RowShape* row : tree.rows) in_tree[row - step.rows.data()] = true;
    }
    for (size_t i = 0; i < step.rows.size(); ++i) {
      if (!in_tree[i]) add_row(blank, step.work, step.rows[i]);
    }
  }

  void finish() {
    const auto pieces = (config_.batch_invariant ? assign_every_piece : assign_evenly)(parts_, config_.geometry);
    for (size_t i = 0; i < parts_.size(); i += parts_[i].joined)
      builder_.join(std::span(parts_).subspan(i, parts_[i].joined));
    // Shared items go first, and other cut ones last.
    const auto turn_of = [&](const Part& part) {
      if (config_.batch_invariant || part.pieces.size() == 1) return 1;
      return part.item.is_shared() ? 0 : 2;
    };
    for (const int turn : {0, 1, 2}) {
      for (const Part& part : parts_) {
        if (turn_of(part) == turn) builder_.add(part);
      }
    }
    builder_.finish();
    parts_.clear();
    needs_ = {};
  }

 private:
  struct Needs {
    size_t items = 0;
    size_t partials = 0;
    size_t partials_a_cut = 0;  // the most that one more cut may add

    Needs operator+(const Needs& other) const {
      return {items + other.items, partials + other.partials, std::max(partials_a_cut, other.partials_a_cut)};
    }
  };

  // Of queries whose results are made of `parts` parts, of which each query has at most `depth`.
  Needs needs_of(size_t queries, const KvSplit& split, size_t parts, size_t depth) const {
    if (config_.batch_invariant) return {parts * split.pieces(), split.pieces() == 1 ? 0 : queries * split.pieces()};
    return depth == 1 ? Needs{1, 0, 2 * queries} : Needs{parts, queries * depth, queries};
  }

  // Returns whether that took a new plan.
  bool make_room(const Needs& more) {
    const Needs all = needs_ + more;
    const size_t partials = all.partials + all.partials_a_cut * (config_.geometry.blocks - 1);
    const bool is_full = builder_.is_full(needs_.items) || partials > config_.geometry.partials();
    if (is_full) finish();
    needs_ = needs_ + more;
    return is_full;
  }

  void add_row(Item item, const Work& work, const RowShape& row) {
    const uint32_t queries = row.tokens * work.group;
    const uint32_t slices = divide_up(queries, abi::kWideQueries);
    for (item.head = 0; item.head < config_.layout.kv_heads; ++item.head) {
      for (uint32_t slice = slices; slice-- > 0;) {  // the longest first
        item.first_query = slice * abi::kWideQueries;
        item.queries = std::min(abi::kWideQueries, queries - item.first_query);
        item.begin = work.first_seen(row.position + item.first_query / work.group);
        item.end = row.position + divide_up(item.first_query + item.queries, work.group);
        const KvSplit split = config_.split_of(item.begin, item.end, slices);
        make_room(needs_of(item.queries, split, 1, 1));
        parts_.push_back({builder_.in_row(item, row), split});
      }
    }
  }

  void add_tree(const Item& blank, const Work& work, const PrefixTree& tree) {
    std::vector<uint32_t> columns = {0};  // by row, and then the end
    for (const RowShape* row : tree.rows) columns.push_back(columns.back() + row->tokens * work.group);
    const Needs needs = needs_of(columns.back(), tree.splits[0], tree.branches.size(), tree.depth);

    std::vector<Part> parts;  // their tables serve every head that is in the same plan
    for (uint32_t head = 0; head < config_.layout.kv_heads; ++head) {
      if (make_room(needs) || parts.empty()) parts = parts_of(blank, tree, columns);
      for (Part& part : parts) part.item.head = head;
      parts_.insert(parts_.end(), parts.begin(), parts.end());
    }
  }

  std::vector<Part> parts_of(const Item& blank, const PrefixTree& tree, std::span<const uint32_t> columns) {
    const uint32_t members = builder_.table_for(tree.rows);
    std::vector<Part> parts;
    for (const PrefixTree::Branch& branch : tree.branches) {
      const RowShape& row = *tree.rows[branch.first_row];
      const uint32_t column = columns[branch.first_row];
      Item item = builder_.in_row(blank, row.within(branch.begin, branch.end, config_.layout.page_size()));
      item.begin = branch.begin;
      item.end = branch.end;
      item.queries = columns[branch.first_row + branch.rows] - column;
      if (branch.rows > 1) {
        item.appends = false;
        item.position = branch.end;
        item.rope_position = item.token = 0;
        item.members = members;
        item.first_query = column;
      }
      parts.push_back({item, tree.splits[branch.first_row], column, 0});
    }
    parts[0].joined = parts.size();
    return parts;
  }

  const PlannerConfig& config_;
  PlanBuilder& builder_;
  std::vector<Part> parts_;
  Needs needs_;
};

// How many things of `bytes` each go in one item, so that `count` of them give a block's two warpgroups one each.
uint32_t transfer_share(uint64_t count, uint64_t bytes, const abi::Geometry& geometry) {
  return std::clamp(divide_up(count, 2 * geometry.blocks), divide_up(kLeastTransferBytes, bytes),
                    divide_up(kMostTransferBytes, bytes));
}

// The appends that cannot be inline, and the reads.
void plan_transfers(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  const uint64_t token_bytes = config.layout.page_bytes() >> config.layout.page_shift;
  uint32_t assigned = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    const StepShape& shape = *steps[step];
    if (shape.rows.empty() || (shape.work.appends ? shape.appends_inline : shape.work.group > 0)) continue;
    const uint32_t share = transfer_share(shape.tokens(), token_bytes, config.geometry);
    for (const RowShape& whole : shape.rows) {
      const RowShape row = whole.new_tokens_only(shape.work, config.layout.page_size());
      const uint32_t end = row.position + row.tokens;
      for (uint32_t begin = row.position; begin < end; begin += share) {
        if (builder.is_full()) builder.finish();
        Item item{.op = shape.work.appends ? Op::kAppend : Op::kRead, .step = static_cast<uint8_t>(step)};
        item.begin = begin;
        item.end = std::min(end, begin + share);
        builder.add(assigned++ % config.geometry.blocks, builder.in_row(item, row));
      }
    }
  }
  builder.finish();
}

}  // namespace

std::vector<Plan> plan_steps(std::span<const StepShape* const> steps, const PlannerConfig& config) {
  std::vector<Plan> plans;
  PlanBuilder builder(config.geometry, plans);
  plan_transfers(steps, config, builder);
  AttentionPlanner attention(config, builder);
  for (size_t step = 0; step < steps.size(); ++step) {
    if (steps[step]->work.group > 0) attention.add(*steps[step], step);
  }
  attention.finish();
  return plans;
}

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config) {
  const uint32_t layers = config.layout.layers;
  const uint32_t share = transfer_share(copies.size() * layers, config.layout.page_bytes(), config.geometry);
  std::vector<Plan> plans;
  PlanBuilder builder(config.geometry, plans);
  uint32_t assigned = 0;
  for (const PageCopy copy : copies) {
    if (builder.is_full()) builder.finish();
    Item item{.op = Op::kCopyPage, .table = builder.table_for(copy)};
    for (item.begin = 0; item.begin < layers; item.begin = item.end) {
      item.end = std::min(layers, item.begin + share);
      builder.add(assigned++ % config.geometry.blocks, item);
    }
  }
  builder.finish();
  return plans;
}

}  // namespace attnd
