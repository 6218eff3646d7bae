// What the contract says the cache holds, in the plainest containers.
#pragma once

#include <map>
#include <utility>

#include "attnd/runtime/config.h"
#include "attnd/tests/engine/harness/call.h"
#include "attnd/tests/reference/attention.h"

namespace attnd::testing {

// Each is [tokens, kv_heads, head_dim].
struct KeysAndValues {
  Values k;
  Values v;
};

// By page and layer. All names share one.
using SchedulerPages = std::map<std::pair<PageId, uint32_t>, KeysAndValues>;

// One name's sequences. It is told only of calls that the engine accepted.
class CacheModel {
 public:
  CacheModel(const CacheConfig& cache, SchedulerPages& pages) : cache_(cache), pages_(pages) {}

  const CacheConfig& cache() const { return cache_; }
  size_t token_width() const { return size_t{cache_.kv_heads} * cache_.head_dim; }

  void update_table(const TestRow& row);
  void append(const TestRow& row, uint32_t layer, std::span<const float> k, std::span<const float> v);
  void fork(SequenceId source, SequenceId target, std::optional<uint32_t> length);
  void release(SequenceId sequence);

  // Good until the next call to the model.
  reference::Context context(SequenceId sequence, uint32_t layer);
  // The tokens that can be read in each layer: the lengths, or all that a table covers.
  std::map<SequenceId, std::vector<uint32_t>> extents() const;

 private:
  KeysAndValues& page(PageId id, uint32_t layer);

  CacheConfig cache_;
  SchedulerPages& pages_;
  std::map<SequenceId, Pages> tables_;                     // the sequences in the scheduler's pages
  std::map<SequenceId, std::vector<KeysAndValues>> held_;  // the others, by layer
  KeysAndValues gathered_;
};

}  // namespace attnd::testing
