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

  struct Run {
    uint32_t begin;
    uint32_t count;
  };

  // In a chain, a query sees one run of positions.
  ATTND_DEVICE Run run_seen(uint32_t query_of_item) const {
    const uint32_t position = task_.item.position + token_of(query_of_item);
    const uint32_t begin = first_seen_from(position);
    return {begin, max(min(task_.item.end, position + 1), begin) - begin};
  }

  // In a tree, it sees a run of old positions, and its ancestors. The result has a bit for each of this thread's
  // columns of the tile at `start`, which are two in every eight.
  ATTND_DEVICE uint32_t tree_columns_seen(uint32_t query_of_item, uint32_t start) const {
    const abi::Item& item = task_.item;
    const uint32_t first = start + lane() % 4 * 2;
    const uint32_t token = token_of(query_of_item);
    const uint32_t position = item.position + abi::depth_of(item, token, task_.words(context_));
    uint32_t seen =
        columns_before(min(item.end, item.position), first) & ~columns_before(first_seen_from(position), first);
    const bool meets_tree = start + V::kTileTokens > item.position;
    for (int32_t above = meets_tree ? static_cast<int32_t>(token) : -1; __any_sync(kAllLanes, above >= 0);) {
      const uint32_t at = abi::climb(item, above, task_.step.window.first_seen(position), task_.words(context_));
      if (at != abi::kNone) seen |= columns_before(at + 1, first) ^ columns_before(at, first);
    }
    return seen;
  }

 private:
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
