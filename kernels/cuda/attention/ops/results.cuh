// From a query's weighted sum of values to the step's outputs, or to a partial result.
#pragma once

#include "attnd/kernels/cuda/attention/block/timeline.cuh"
#include "attnd/kernels/cuda/attention/ops/softmax.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

template <typename V>
ATTND_DEVICE float sink_of(const Context& context, const Task& task, Query query) {
  if constexpr (V::kOnViews) return with_views<V>(context).views.sinks[query.head];
  return task.constant(context, task.step.rope_pairs + query.head);
}

template <typename V>
ATTND_DEVICE float& lse_of(const Context& context, const Task& task, Query query) {
  if constexpr (V::kOnViews) return *reinterpret_cast<float*>(with_views<V>(context).views.lse.at(query.index));
  return task.step.lse[query.index];
}

template <typename V, DType kType>
ATTND_DEVICE void write_out(const Context& context, const Task& task, uint32_t index, const Vector<V::kDim>& vector) {
  if constexpr (V::kOnViews) {
    void* to = static_cast<std::byte*>(task.step.out) + with_views<V>(context).views.out.offset(index);
    vector.template write<kType>(to, 0, context.layout.head_dim);
  } else {
    vector.template write<kType>(task.step.out, index, context.layout.head_dim);
  }
}

// Adds the query's sink, has the `speaker` write its LSE, and returns what its sum of values must be multiplied by.
template <typename V>
ATTND_DEVICE float conclude(const Context& context, const Task& task, Query query, Denominator total, bool speaker) {
  const abi::StepArgs& step = task.step;
  float decay = 1;
  if (step.has_sinks) {
    const float sink = without_overflow(sink_of<V>(context, task, query) * kLog2E, true);
    const float top = fmaxf(total.top, sink);
    decay = fast_exp2(total.top - top);
    total = {top, __fmaf_rn(total.sum, decay, fast_exp2(sink - top))};
  }
  if (step.lse != nullptr && speaker) lse_of<V>(context, task, query) = (total.top + __log2f(total.sum)) * float{M_LN2};
  return __fdividef(decay, total.sum) * step.v_scale;
}

// The merge polls these words while they are written, so the stores are atomic. A word that was kUnwritten would hang
// it. Sums and products give only the NaN 0x7FFFFFFF, which must therefore not be negated here.
template <typename V>
ATTND_DEVICE void write_partials(const Context& context, const Task& task, Consumer consumer, const Softmax<V>& softmax,
                                 const float (&sums)[V::kDim / 2]) {
  const Share share(task, consumer);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    if (share.in_warp() <= 8 * half) break;
    const Denominator total = softmax.total(half);
    if (accumulator_row(half) < share.in_warp()) {
      const uint32_t index = task.in_scratch<V>(context, task.item.partial + share.query_at(accumulator_row(half)));
      auto* denominator = reinterpret_cast<float2*>(context.scratch.denominators + index);
      if (lane() % 4 == 0) store_relaxed_gpu(*denominator, {total.top, total.sum});
      const float factor = total.sum == 0 ? 0 : __fdividef(1, total.sum);
      auto* mean = reinterpret_cast<float2*>(context.scratch.means + size_t{index} * V::kDim) + lane() % 4;
#pragma unroll
      for (uint32_t i = 2 * half; i < V::kDim / 2; i += 4) {
        store_relaxed_gpu(mean[i / 4 * 4], {sums[i] * factor, sums[i + 1] * factor});
      }
    }
    __syncwarp();
  }
}

// Writes a consumer's accumulators. They pass through its query tile, 8 rows a warp at a time, to become whole vectors:
// as they lie in the registers, they would cross PCIe 16 bytes a packet.
template <typename V>
ATTND_DEVICE void write_outputs(const Context& context, const Task& task, Consumer consumer, const Softmax<V>& softmax,
                                const float (&sums)[V::kDim / 2], std::byte* query_tile) {
  constexpr uint32_t kRowBytes = V::kDim * sizeof(float);
  std::byte* rows = query_tile + warp() * 8 * kRowBytes;
  const auto at = [&](uint32_t row, uint32_t dim) {
    return rows + row * kRowBytes + (dim * sizeof(float) ^ row % 4 * 32);  // swizzled against bank conflicts
  };
  const Share share(task, consumer);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    if (share.in_warp() <= 8 * half) break;
    const uint32_t count = min(share.in_warp() - 8 * half, 8U);
    const Query query = locate(context, task, share.query_at(accumulator_row(half)));
    const float factor = conclude<V>(context, task, query, softmax.total(half), lane() % 4 == 0 && lane() / 4 < count);

#pragma unroll
    for (uint32_t i = 2 * half; i < V::kDim / 2; i += 4) {
      *reinterpret_cast<float2*>(at(lane() / 4, i / 4 * 8 + lane() % 4 * 2)) = {sums[i] * factor, sums[i + 1] * factor};
    }
    __syncwarp();
    with_format<V>(task.step.output_dtype, [&]<DType kType>(Format<kType>) {
#pragma unroll 4
      for (uint32_t row = 0; row < count; ++row) {
        typename Vector<V::kDim>::Stored stored;
#pragma unroll
        for (uint32_t quad = 0; quad < Vector<V::kDim>::kQuads; ++quad) {
          stored.quads[quad] = *reinterpret_cast<const Quad*>(at(row, Vector<V::kDim>::dim(4 * quad) % V::kDim));
        }
        const auto vector = Vector<V::kDim>::template decoded<DType::kF32>(stored);
        write_out<V, kType>(context, task, from_lane(query.index, 4 * row), vector);
      }
    });
    __syncwarp();
  }
}

}  // namespace attnd::cuda
