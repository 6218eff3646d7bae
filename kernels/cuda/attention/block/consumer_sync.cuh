// One of a block's two consumer warpgroups, and how it keeps its warps in step.
#pragma once

#include "attnd/kernels/cuda/attention/block/variant.cuh"
#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

struct Consumer {
  uint32_t number;

  // At the barrier that has its warpgroup's number.
  static ATTND_DEVICE void sync() { sync_at(thread_in_block() / kWarpgroupThreads, kWarpgroupThreads); }

  // Consumers that share an item take turns to start their products, so that one weighs while the other multiplies.
  // Left alone, they may fall into step and stay there, which is up to a fifth slower.
  ATTND_DEVICE void wait_for_turn() const { sync_at(kFirstTurn + number, kConsumers * kWarpgroupThreads); }
  ATTND_DEVICE void pass_turn() const { arrive_at(kFirstTurn + (number ^ 1), kConsumers * kWarpgroupThreads); }

  static constexpr uint32_t kFirstTurn = 1 + kConsumers;
};

}  // namespace attnd::cuda
