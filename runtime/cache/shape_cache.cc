#include "attnd/runtime/cache/shape_cache.h"

#include <algorithm>

namespace attnd {

constexpr size_t kRecentShapes = 64;
constexpr size_t kRecentPages = 1 << 22;

std::shared_ptr<StepShape> ShapeCache::shape_of(Work work, std::span<const Row> rows, const SequenceTable& sequences,
                                                bool writes_alone) {
  key_.clear();
  parents_.clear();
  sequences_.clear();
  for (const Row& row : rows) {
    if (row.tokens == 0) continue;
    const Sequence& sequence = sequences.at(row.sequence);
    const bool is_tree = abi::branches(row.parents);
    key_.push_back({sequence.tables[work.layer_group].version, row.position, row.tokens,
                    row.rope_position.value_or(row.position), is_tree});
    if (is_tree) parents_.insert(parents_.end(), row.parents.begin(), row.parents.end());
    sequences_.push_back(&sequence);
  }
  for (const auto& [key, parents, shape] : recent_) {
    if (shape->work == work && key == key_ && parents == parents_) return shape;
  }

  while (recent_.size() >= kRecentShapes || recent_pages_ > kRecentPages) {
    recent_pages_ -= recent_.back().shape->held_entries;
    recent_.pop_back();
  }
  recent_.push_front({key_, parents_, make_shape(work, writes_alone)});
  recent_pages_ += recent_.front().shape->held_entries;
  return recent_.front().shape;
}

std::shared_ptr<StepShape> ShapeCache::make_shape(Work work, bool writes_alone) {
  auto shape = std::make_shared<StepShape>(StepShape{work});
  uint32_t token = 0;
  const int32_t* parents = parents_.data();
  for (size_t i = 0; i < key_.size(); ++i) {
    const RowKey& row = key_[i];
    const PageList& table = sequences_[i]->tables[work.layer_group].pages;
    const RowShape whole{row.position, row.tokens, row.rope_position, token, {table.id(), 0, table.entries()},
                         row.is_tree};
    shape->rows.push_back(whole.within(work.first_seen(row.position), row.position + row.tokens, page_size_));
    shape->holds.push_back(table.hold());
    shape->held_entries += table.size();
    if (row.is_tree) {
      shape->nodes.resize(token);
      for (uint32_t own = 0; own < row.tokens; ++own) shape->nodes.push_back(abi::node_of(parents, own));
      parents += row.tokens;
    }
    token += row.tokens;
  }

  const auto is_narrow = [&](const RowShape& row) { return row.tokens * work.group <= abi::kNarrowQueries; };
  shape->appends_inline = work.appends && work.group > 0 && std::ranges::all_of(shape->rows, is_narrow) &&
                          (writes_alone || !shares_a_written_page(*shape));
  return shape;
}

// Only the scheduler's pages can be: one of the engine's is copied before a second holder writes to it.
bool ShapeCache::shares_a_written_page(const StepShape& shape) {
  written_.clear();
  for (size_t i = 0; i < shape.rows.size(); ++i) {
    if (!sequences_[i]->in_scheduler_pages()) continue;
    for (const PageId page : shape.rows[i].new_tokens_only(shape.work, page_size_).table.pages) written_.insert(page);
  }
  size_t uses = 0;
  for (size_t i = 0; i < shape.rows.size(); ++i) {
    if (!sequences_[i]->in_scheduler_pages()) continue;
    uses += std::ranges::count_if(shape.rows[i].table.pages, [&](PageId page) { return written_.contains(page); });
  }
  return uses > written_.size();
}

}  // namespace attnd
