// Makes the shapes of steps from their sequences, and remembers the last few, along with their plans.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "attnd/runtime/cache/sequence.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

// A set of pages that costs a bit a page, and empties in the time that it took to fill.
class PageSet {
 public:
  explicit PageSet(uint32_t pages) : marked_(pages) {}

  size_t size() const { return members_.size(); }
  bool contains(PageId page) const { return marked_[page]; }

  void insert(PageId page) {
    if (!marked_[page]) members_.push_back(page);
    marked_[page] = true;
  }

  void clear() {
    for (const PageId page : members_) marked_[page] = false;
    members_.clear();
  }

 private:
  std::vector<bool> marked_;
  std::vector<PageId> members_;
};

class ShapeCache {
 public:
  explicit ShapeCache(const CacheConfig& cache) : page_size_(cache.page_size), written_(cache.scheduler_pages) {}

  // The rows' sequences must exist, and their tables cover them. `writes_alone` is as the SequenceKeeper says.
  std::shared_ptr<StepShape> shape_of(Work work, std::span<const Row> rows, const SequenceTable& sequences,
                                      bool writes_alone);

 private:
  struct RowKey {
    uint64_t table_version;
    uint32_t position;
    uint32_t tokens;
    uint32_t rope_position;
    bool is_tree;

    bool operator==(const RowKey&) const = default;
  };

  struct Entry {
    std::vector<RowKey> key;
    std::vector<int32_t> parents;
    std::shared_ptr<StepShape> shape;
  };

  std::shared_ptr<StepShape> make_shape(Work work, bool writes_alone);
  bool shares_a_written_page(const StepShape& shape);

  uint32_t page_size_;
  std::deque<Entry> recent_;  // newest first
  size_t recent_pages_ = 0;

  // Of the call in progress.
  std::vector<RowKey> key_;
  std::vector<int32_t> parents_;  // of the rows that are trees
  std::vector<const Sequence*> sequences_;
  PageSet written_;
};

}  // namespace attnd
