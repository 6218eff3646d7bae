// From a query's weighted sum of values to the step's outputs, or to a partial result.
#pragma once

#include "attnd/kernels/cuda/ops/softmax.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// Tells other blocks that the consumer's partial results are in scratch.
ATTND_DEVICE void raise_flags(const Launch& launch, const Task& task, Team team, Share share) {
  team.sync();
  if (thread_in_warpgroup() >= share.count) return;
  const uint32_t partial = task.item.partial + share.first + thread_in_warpgroup();
  store_release_gpu(launch.scratch.flags[task.in_scratch(launch, partial)], task.command + 1);
}

ATTND_DEVICE void await_flag(const Launch& launch, const Task& task, uint32_t partial) {
  const uint64_t& flag = launch.scratch.flags[task.in_scratch(launch, partial)];
  while (load_acquire_gpu(flag) != task.command + 1) {
  }
}

// Adds the query's sink, has the `speaker` write its LSE, and returns what its sum of values must be multiplied by.
ATTND_DEVICE float conclude(const Launch& launch, const Task& task, Query query, Denominator total, bool speaker) {
  const abi::StepArgs& step = task.step;
  float decay = 1;
  if (step.has_sinks) {
    const float sink = without_overflow(task.constant(launch, step.rope_pairs + query.head) * kLog2E, true);
    const float top = fmaxf(total.top, sink);
    decay = fast_exp2(total.top - top);
    total = {top, __fmaf_rn(total.sum, decay, fast_exp2(sink - top))};
  }
  if (step.lse != nullptr && speaker) step.lse[query.index] = (total.top + __log2f(total.sum)) * float{M_LN2};
  return __fdividef(decay, total.sum) * step.v_scale;
}

// Writes a consumer's accumulators. They pass through its query tile, 8 rows a warp at a time, to become whole vectors:
// as they lie in the registers, they would cross PCIe 16 bytes a packet.
template <typename V>
ATTND_DEVICE void write_results(const Launch& launch, const Task& task, Team team, const Softmax<V>& softmax,
                                const float (&sums)[V::kDim / 2], std::byte* query_tile) {
  constexpr uint32_t kRowBytes = V::kDim * sizeof(float);
  std::byte* rows = query_tile + warp() * 8 * kRowBytes;
  const auto at = [&](uint32_t row, uint32_t dim) {
    return rows + row * kRowBytes + (dim * sizeof(float) ^ row % 4 * 32);  // swizzled against bank conflicts
  };
  const bool is_partial = task.item.partial != abi::kNone;
  void* tensor = is_partial ? launch.scratch.means : task.step.out;

  team.sync();  // every warp's products have finished with the tile
  const Share share(task, team);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    if (share.in_warp() <= 8 * half) break;
    const uint32_t count = min(share.in_warp() - 8 * half, 8U);
    const uint32_t query_of_item = share.query_at(accumulator_row(half));
    const bool speaker = lane() % 4 == 0 && lane() / 4 < count;
    const Denominator total = softmax.total(half);
    uint32_t index;
    float factor;
    if (is_partial) {
      index = task.in_scratch(launch, task.item.partial + query_of_item);
      factor = total.sum == 0 ? 0 : __fdividef(1, total.sum);
      if (speaker) launch.scratch.denominators[index] = total;
    } else {
      const Query query = locate(launch, task, query_of_item);
      index = query.index;
      factor = conclude(launch, task, query, total, speaker);
    }

#pragma unroll
    for (uint32_t i = 2 * half; i < V::kDim / 2; i += 4) {
      *reinterpret_cast<float2*>(at(lane() / 4, i / 4 * 8 + lane() % 4 * 2)) = {sums[i] * factor, sums[i + 1] * factor};
    }
    __syncwarp();
    with_format(is_partial ? DType::kF32 : task.step.output_dtype, [&]<DType kType>(Format<kType>) {
#pragma unroll 4
      for (uint32_t row = 0; row < count; ++row) {
        typename Vector<V::kDim>::Stored stored;
#pragma unroll
        for (uint32_t quad = 0; quad < Vector<V::kDim>::kQuads; ++quad) {
          stored.quads[quad] = *reinterpret_cast<const Quad*>(at(row, Vector<V::kDim>::dim(4 * quad) % V::kDim));
        }
        const auto vector = Vector<V::kDim>::template decoded<DType::kF32>(stored);
        vector.template write<kType>(tensor, from_lane(index, 4 * row), launch.layout.head_dim);
      }
    });
    __syncwarp();
  }
  if (is_partial) raise_flags(launch, task, team, share);
}

}  // namespace attnd::cuda
