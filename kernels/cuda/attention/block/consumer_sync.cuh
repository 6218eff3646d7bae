// One of a block's two consumer warpgroups, and how it keeps step with itself and with the other.
#pragma once

#include "attnd/kernels/cuda/attention/block/variant.cuh"
#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

struct Consumer {
  uint32_t number;

  ATTND_DEVICE void sync() const { sync_at(kFirstSync + number, kWarpgroupThreads); }

  // On a wide item the two take turns at the tensor cores, so that one's softmax runs under the other's products.
  ATTND_DEVICE void await_turn() const { sync_at(kFirstTurn + number, kConsumers * kWarpgroupThreads); }
  ATTND_DEVICE void pass_turn() const { arrive_at(kFirstTurn + (number ^ 1), kConsumers * kWarpgroupThreads); }

  static constexpr uint32_t kFirstSync = 1;
  static constexpr uint32_t kFirstTurn = kFirstSync + kConsumers;
};

}  // namespace attnd::cuda
