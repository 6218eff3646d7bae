#include "attnd/runtime/cache/shape_cache.h"

#include <algorithm>

#include "attnd/common/rounding.h"

namespace attnd {

constexpr size_t kRecentShapes = 64;
constexpr size_t kRecentPages = 1 << 22;

std::shared_ptr<StepShape> ShapeCache::shape_of(Work work, std::span<const Row> rows, const SequenceTable& sequences) {
  key_.clear();
  sequences_.clear();
  for (const Row& row : rows) {
    if (row.tokens == 0) continue;
    const Sequence& sequence = sequences.at(row.sequence);
    key_.push_back({sequence.table_version, row.position, row.tokens, row.rope_position.value_or(row.position)});
    sequences_.push_back(&sequence);
  }
  for (const auto& [key, shape] : recent_) {
    if (key == key_ && shape->work == work) return shape;
  }

  while (recent_.size() >= kRecentShapes || recent_pages_ > kRecentPages) {
    recent_pages_ -= recent_.back().shape->pages.size();
    recent_.pop_back();
  }
  recent_.push_front({key_, make_shape(work)});
  recent_pages_ += recent_.front().shape->pages.size();
  return recent_.front().shape;
}

std::shared_ptr<StepShape> ShapeCache::make_shape(Work work) {
  auto shape = std::make_shared<StepShape>(StepShape{work});
  uint32_t token = 0;
  size_t pages = 0;
  for (size_t i = 0; i < key_.size(); ++i) {
    const RowKey& row = key_[i];
    const uint32_t first = work.first_seen(row.position) / page_size_;
    const uint32_t count = divide_up(row.position + row.tokens, page_size_) - first;
    shape->rows.push_back({row.position, row.tokens, row.rope_position, token, first,
                           std::span(sequences_[i]->table).subspan(first, count)});
    token += row.tokens;
    pages += count;
  }

  // Later calls may change the tables before this step is planned, so it takes its own copy.
  shape->pages.reserve(pages);
  for (RowShape& row : shape->rows) {
    row.pages = {shape->pages.insert(shape->pages.end(), row.pages.begin(), row.pages.end()), row.pages.size()};
  }

  const auto is_narrow = [&](const RowShape& row) { return row.tokens * work.group <= abi::kNarrowQueries; };
  shape->appends_inline =
      work.appends && work.group > 0 && std::ranges::all_of(shape->rows, is_narrow) && !shares_a_written_page(*shape);
  return shape;
}

// Only the scheduler's pages can be: one of the engine's is copied before a second holder writes to it.
bool ShapeCache::shares_a_written_page(const StepShape& shape) {
  written_.clear();
  for (size_t i = 0; i < shape.rows.size(); ++i) {
    if (!sequences_[i]->in_scheduler_pages()) continue;
    for (const PageId page : shape.rows[i].new_tokens_only(shape.work, page_size_).pages) written_.insert(page);
  }
  size_t uses = 0;
  for (size_t i = 0; i < shape.rows.size(); ++i) {
    if (!sequences_[i]->in_scheduler_pages()) continue;
    uses += std::ranges::count_if(shape.rows[i].pages, [&](PageId page) { return written_.contains(page); });
  }
  return uses > written_.size();
}

}  // namespace attnd
