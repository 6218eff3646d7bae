// The results of queries that attend to nothing: zeros for padding, and NaN for a bad row.
#pragma once

#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/cuda/attention/ops/results.cuh"

namespace attnd::cuda {

// Either word is the same number as an F32 and as a pair of any 16-bit format.
constexpr uint32_t kZeroBits = 0;
constexpr uint32_t kNaNBits = 0x7FFF'7FFF;

// By a warp. `index` is of a vector of out.
ATTND_DEVICE void fill_output(const ViewContext& context, uint32_t index, uint32_t bits) {
  const abi::Views& views = context.views;
#pragma unroll
  for (uint32_t first = 0; first < abi::kMaxHeadDim / 8; first += kLanes) {
    if ((first + lane()) * 8 < context.layout.v_dim)
      reinterpret_cast<uint4*>(views.out.at(index))[first + lane()] = {bits, bits, bits, bits};
  }
  if (lane() == 0 && views.lse.data != nullptr) *reinterpret_cast<uint32_t*>(views.lse.at(index)) = bits;
}

// A kZero or kPoison item. One that is a piece of its row is a kPoison, and its NaN spreads through the merge.
template <typename V>
ATTND_DEVICE void fill(const Context& context, const Task& task) {
  const uint32_t bits = task.item.op == abi::Op::kZero ? kZeroBits : kNaNBits;
  for (uint32_t query = warp(); query < task.item.queries; query += kWarps) {
    if (task.item.partial == abi::kNone) {
      fill_output(with_views<V>(context), locate(context, task, query).index, bits);
      continue;
    }
    const float2 pair = {__uint_as_float(bits), __uint_as_float(bits)};
    for (uint32_t result = abi::results_of(task.item); result-- > 0;) {
      const uint32_t index = task.in_scratch<V>(context, task.item.partial + result * task.item.stride + query);
      if (lane() == 0) store_relaxed_gpu(reinterpret_cast<float2&>(context.scratch.denominators[index]), {0, pair.x});
      auto* sums = reinterpret_cast<float2*>(context.scratch.sums + size_t{index} * V::kValueDim);
      for (uint32_t i = lane(); i < V::kValueDim / 2; i += kLanes) store_relaxed_gpu(sums[i], pair);
    }
  }
}

}  // namespace attnd::cuda
