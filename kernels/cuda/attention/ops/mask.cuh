// Which of an attend item's positions each query sees.
#pragma once

#include "attnd/kernels/cuda/attention/ops/queries.cuh"

namespace attnd::cuda {

template <typename V>
class Mask {
 public:
  ATTND_DEVICE Mask(const Context& context, const Task& task, Share<V> share) : context_(context), task_(task) {
    const abi::Item& item = task.item;
    clear_begin_ = uniform(first_seen_from(item.position + token_of(share.first + share.count - 1)));
    clear_end_ = uniform(min(item.end, item.position + (item.is_tree() ? 0 : token_of(share.first))));
  }

  // Whether the tile at `start` has a token that is new to some query, or hidden from it.
  ATTND_DEVICE bool is_edge(uint32_t start) const {
    return start < clear_begin_ || start + V::kTileTokens > clear_end_;
  }

  // A bit for each of this thread's columns of the tile at `start`, which are two in every eight. In a chain, a query
  // sees one run of positions. In a tree, it sees a run of old ones, and its ancestors.
  template <bool kMayBeTree>
  ATTND_DEVICE uint32_t columns_seen(uint32_t query_of_item, uint32_t start) const {
    const abi::Item& item = task_.item;
    const bool is_tree = kMayBeTree && uniform(item.is_tree());
    const uint32_t first = start + lane() % 4 * 2;
    const uint32_t token = token_of(query_of_item);
    const uint32_t position = item.position + (is_tree ? abi::depth_of(item, token, task_.words(context_)) : token);
    const uint32_t end = min(item.end, is_tree ? item.position : position + 1);
    const uint32_t run = columns_before(end, first) & ~columns_before(first_seen_from(position), first);
    return is_tree && start + V::kTileTokens > item.position ? run | columns_of_path(token, position, first) : run;
  }

 private:
  // Those of the token at `position` and of its ancestors.
  ATTND_DEVICE uint32_t columns_of_path(uint32_t token, uint32_t position, uint32_t first) const {
    uint32_t columns = 0;
    for (auto above = static_cast<int32_t>(token); __any_sync(kAllLanes, above >= 0);) {
      const uint32_t at = abi::climb(task_.item, above, task_.step.window.first_seen(position), task_.words(context_));
      if (at != abi::kNone) columns |= columns_before(at + 1, first) ^ columns_before(at, first);
    }
    return columns;
  }

  // `first` is the position of the thread's first column.
  static ATTND_DEVICE uint32_t columns_before(uint32_t position, uint32_t first) {
    const uint32_t distance = max(position, first) - first;
    return __funnelshift_lc(~0U, 0, distance / 8 * 2 + min(distance % 8, 2U));
  }

  ATTND_DEVICE uint32_t token_of(uint32_t query_of_item) const {
    return (task_.item.first_query + query_of_item) / task_.step.group;
  }

  ATTND_DEVICE uint32_t first_seen_from(uint32_t position) const {
    return max(task_.item.begin, abi::window_of(task_.item, task_.step).first_seen(position));
  }

  const Context& context_;
  const Task& task_;
  // The old positions that every query sees.
  uint32_t clear_begin_;
  uint32_t clear_end_;
};

}  // namespace attnd::cuda
