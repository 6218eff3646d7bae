#pragma once

#include "attnd/kernels/cuda/attention/context.h"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// Notes that this warp has got there. Even a test of whether to would add 0.3 µs to a step, so it takes a variant.
template <typename V>
ATTND_DEVICE void mark(const Context& context, abi::Moment moment) {
  if (V::kKeepsTimeline && lane() == 0) raise_relaxed_gpu(context.timeline[moment], nanoseconds());
}

}  // namespace attnd::cuda
