#include "attnd/runtime/plan/attention_plans.h"

#include <bit>
#include <map>
#include <memory>

#include "attnd/runtime/plan/parallel/planner.h"

namespace attnd {
namespace {

using parallel::SerialTeam;

struct StepRow {
  RowShape shape;
  uint8_t step;
  bool appends_inline;
};

// For rows with the same work.
class AttentionPlanner {
 public:
  AttentionPlanner(const PlannerConfig& config, const Work& work, std::span<const abi::Node> nodes,
                   PlanBuilder& builder)
      : config_(config), work_(work), nodes_(nodes), builder_(builder) {}

  // Rows that are too much for one command are halved, until they fit.
  void plan(std::span<StepRow> rows) {
    if (plan_if_they_fit(rows)) return;
    if (rows.size() > 1) {
      plan(rows.first(rows.size() / 2));
      return plan(rows.subspan(rows.size() / 2));
    }
    StepRow halves[] = {rows[0], rows[0]};
    RowShape& later = halves[1].shape;
    const uint32_t taken = halves[0].shape.tokens /= 2;
    later = {later.position + taken, later.tokens - taken, later.rope_position + taken, later.token + taken,
             later.table};
    for (StepRow& half : halves) plan({&half, 1});
  }

 private:
  parallel::Limits limits_for(std::span<const StepRow> rows) const {
    parallel::Limits limits{.kv_heads = config_.layout.kv_heads,
                            .group = work_.group,
                            .page_shift = config_.layout.page_shift,
                            .window = work_.window,
                            .blocks = config_.geometry.blocks,
                            .tile_shift = static_cast<uint32_t>(std::countr_zero(config_.geometry.tile_tokens)),
                            .rows = static_cast<uint32_t>(rows.size()),
                            .batch_invariant = config_.batch_invariant,
                            .is_late = work_.is_late,
                            .spares_scratch = false,
                            .hidden_queries = config_.geometry.hidden_queries,
                            .item_queries = config_.geometry.item_queries};
    for (const StepRow& row : rows) limits.tokens += row.shape.tokens;
    return limits;
  }

  // If they do not, it may put those that share pages side by side.
  bool plan_if_they_fit(std::span<StepRow> rows) {
    parallel::Limits limits = limits_for(rows);
    const uint32_t width =
        std::ranges::max(rows, {}, [](const StepRow& row) { return row.shape.table.end(); }).shape.table.end();
    const uint64_t items_a_head = rows.size() + uint64_t{limits.tokens} * limits.group / limits.item_queries;
    if (rows.size() > 1 || (limits.tokens > 1 && !rows[0].shape.is_tree)) {
      if (items_a_head * limits.kv_heads * sizeof(abi::Item) > kPlanBytes || width > limits.most_width()) return false;
    }
    while (width > limits.most_width())
      ++limits.tile_shift;  // one token or one tree cannot be halved, but can be cut more coarsely

    const size_t bytes = parallel::Workspace::bytes(limits, limits.rows) + parallel::bytes_of_parts(limits.parts());
    const auto workspace = std::make_unique_for_overwrite<std::byte[]>(bytes);
    parallel::State s(limits, limits.rows, {workspace.get(), bytes});
    *s.totals = {};
    s.nodes = nodes_.data();
    std::ranges::transform(rows, s.rows, [](const StepRow& row) {
      const RowShape& shape = row.shape;
      return parallel::Row{shape.table.pages.data() - shape.table.first,
                           abi::Op::kAttend,
                           row.step,
                           shape.is_tree,
                           shape.position,
                           shape.rope_position,
                           shape.token,
                           shape.tokens};
    });
    parallel::divide_work<SerialTeam>(s);

    const std::vector<TableRange> tables = tables_of(s, rows);
    size_t plan_bytes = s.part_count * sizeof(abi::Item);
    for (const TableRange& table : tables) plan_bytes += room_for(table) * sizeof(PageId);
    if (rows.size() > 1 && (plan_bytes > kPlanBytes || s.totals->partials > config_.geometry.partials())) {
      const std::vector unsorted(rows.begin(), rows.end());
      for (uint32_t place = 0; place < rows.size(); ++place) rows[place] = unsorted[s.keys[place].row];
      return false;
    }
    build(s, rows, tables);
    return true;
  }

  // A row's table is not needed for the positions that it reads through another's.
  std::vector<TableRange> tables_of(const parallel::State& s, std::span<const StepRow> rows) const {
    std::vector<TableRange> tables(rows.size());
    for (uint32_t i = parallel::shared_segments(s) + s.row_count; i-- > 0;) {  // each row's earliest segment is last
      const parallel::Segment& segment = s.segments[i];
      if (segment.tokens == 0) continue;
      const TableRange& whole = rows[segment.row].shape.table;
      tables[segment.row] = whole.part(segment.begin >> config_.layout.page_shift, whole.end());
    }
    return tables;
  }

  // The planner leaves gaps between its items, which an upload should not carry.
  void build(const parallel::State& s, std::span<const StepRow> rows, std::span<const TableRange> tables) {
    const parallel::Limits& limits = s.limits;
    const auto sparse = std::make_unique_for_overwrite<std::byte[]>(limits.plan_bytes());
    parallel::write_plan<SerialTeam>(s, sparse.get(), [&](uint32_t r) { builder_.add_table(tables[r]); });
    const auto* items = reinterpret_cast<const abi::Item*>(sparse.get() + abi::item_offset(0));
    builder_.add_words({sparse.get() + limits.members() * sizeof(uint32_t), s.sharing_tokens * sizeof(abi::Member)});
    const uint32_t first_node = builder_.add_words(std::as_bytes(nodes_));

    const auto add = [&](uint32_t block, abi::Item item) {
      item.appends = item.appends && rows[item.table].appends_inline;
      if (item.is_shared()) item.members -= limits.members();
      if (item.is_tree()) item.nodes += first_node - limits.nodes();
      builder_.add(block, item);
    };
    for (uint32_t block = 0; block < limits.blocks; ++block) {
      if (items[block].op == abi::Op::kNothing) continue;
      for (uint32_t i = block; i != abi::kNone; i = items[i].next) add(block, items[i]);
    }
    // The last blocks tend to have had the least to do.
    for (uint32_t i = 0; i < s.totals->merges; ++i)
      add(limits.blocks - 1 - i % limits.blocks, items[limits.first_merge() + i]);
    builder_.finish();
  }

  const PlannerConfig& config_;
  const Work& work_;
  std::span<const abi::Node> nodes_;
  PlanBuilder& builder_;
};

}  // namespace

void plan_attention(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  std::map<Work, std::vector<StepRow>> by_work;
  for (size_t i = 0; i < steps.size(); ++i) {
    const StepShape& step = *steps[i];
    if (step.work.group == 0) continue;
    for (const RowShape& row : step.rows)
      by_work[step.work].push_back({row, static_cast<uint8_t>(i), step.appends_inline});
  }
  for (auto& [work, rows] : by_work) AttentionPlanner(config, work, steps.front()->nodes, builder).plan(rows);
}

}  // namespace attnd
