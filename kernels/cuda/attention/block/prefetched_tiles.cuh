// The tiles that the prefetcher has put in the loader's empty slots, for a command that has not come yet.
//
// A tile is known by where in the pool it came from, so it serves whatever plan and page table name the same bytes.
// It cannot be stale. The prefetcher starts when every command is complete, its tiles are offered to one command only,
// and no command writes a tile that it also loads whole.
#pragma once

#include "attnd/kernels/cuda/attention/block/variant.cuh"
#include "attnd/kernels/cuda/attention/context.h"
#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

ATTND_DEVICE uint32_t run_shift(const Context& context) { return min(context.layout.page_shift, kLongestRunShift); }
ATTND_DEVICE uint32_t run_tokens(const Context& context) { return 1U << run_shift(context); }

template <typename V>
struct PrefetchedTiles {
  static constexpr uint32_t kTiles = V::kWidens ? V::kFP8Slots : V::kKeySlots;

  static ATTND_DEVICE uint32_t origin_of(const Context& context, const std::byte* keys) {
    return static_cast<uint64_t>(keys - context.pool) / (kShortestRun * V::kCacheVectorBytes);
  }

  abi::Item item;                                           // the prefetcher's
  uint32_t origins[kTiles][V::kTileTokens / kShortestRun];  // by slot and run
  Barrier landed;                                           // a phase for each time that the prefetcher starts
};

}  // namespace attnd::cuda
