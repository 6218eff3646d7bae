// One of a block's two consumer warpgroups, and how it keeps its warps in step.
#pragma once

#include "attnd/kernels/cuda/attention/block/variant.cuh"
#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

struct Consumer {
  uint32_t number;

  ATTND_DEVICE void sync() const { sync_at(kFirstSync + number, kWarpgroupThreads); }

  static constexpr uint32_t kFirstSync = 1;
};

}  // namespace attnd::cuda
