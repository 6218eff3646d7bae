// Makes the shapes of steps from their sequences, and remembers the last few, along with their plans.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "attnd/runtime/cache/pages.h"
#include "attnd/runtime/cache/sequence_table.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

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

    bool operator==(const RowKey&) const = default;
  };

  struct Entry {
    std::vector<RowKey> key;
    std::shared_ptr<StepShape> shape;
  };

  std::shared_ptr<StepShape> make_shape(Work work, bool writes_alone);
  bool shares_a_written_page(const StepShape& shape);

  uint32_t page_size_;
  std::deque<Entry> recent_;  // newest first
  size_t recent_pages_ = 0;

  // Of the call in progress.
  std::vector<RowKey> key_;
  std::vector<const Sequence*> sequences_;
  PageSet written_;
};

}  // namespace attnd
