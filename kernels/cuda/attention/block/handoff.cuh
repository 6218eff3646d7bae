// Where the consumers split the columns of the values, the first scores and weighs each tile for both. This is how the
// weights get to the second.
#pragma once

#include "attnd/kernels/cuda/attention/block/consumer_sync.cuh"
#include "attnd/kernels/cuda/attention/context.h"

namespace attnd::cuda {

// Each thread's go to the thread of the same number, so that they need no layout.
template <typename V>
struct Handoff {
  static constexpr uint32_t kQuads = V::kTileTokens / 16;

  uint4 weights[kQuads][kWarpgroupThreads];
  Denominator totals[abi::kNarrowQueries];  // with the tile's weights counted

  static ATTND_DEVICE void wait_until_empty() { sync_at(kEmpty, kThreads); }
  static ATTND_DEVICE void fill() { arrive_at(kFull, kThreads); }
  static ATTND_DEVICE void wait_until_full() { sync_at(kFull, kThreads); }
  static ATTND_DEVICE void empty() { arrive_at(kEmpty, kThreads); }

  static constexpr uint32_t kEmpty = Consumer::kFirstTurn + kConsumers;
  static constexpr uint32_t kFull = kEmpty + 1;
  static constexpr uint32_t kThreads = kConsumers * kWarpgroupThreads;
};

}  // namespace attnd::cuda
