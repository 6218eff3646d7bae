// From a query's weighted sum of values to the step's outputs, or to a partial result.
#pragma once

#include "attnd/kernels/cuda/attention/block/timeline.cuh"
#include "attnd/kernels/cuda/attention/ops/fold.cuh"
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

template <typename V>
ATTND_DEVICE std::byte* out_of(const Context& context, const Task& task, Query query) {
  auto* out = static_cast<std::byte*>(task.step.out);
  if constexpr (V::kOnViews) return out + with_views<V>(context).views.out.offset(query.index);
  return out + size_t{query.index} * (context.layout.v_dim * size_of(task.step.output_dtype));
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
// it. An addition gives only the NaN 0x7FFFFFFF, which must therefore not be negated here.
template <typename V>
ATTND_DEVICE void write_partials(const Context& context, const Task& task, Consumer consumer, uint32_t partial,
                                 const Denominator (&totals)[2], const float (&sums)[V::kColumns / 2]) {
  const Share<V> share(task, consumer);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    if (share.in_warp() <= 8 * half) break;
    const uint32_t index = task.in_scratch<V>(context, partial + share.query_at(accumulator_row(half)));
    if (accumulator_row(half) < share.in_warp()) {
      auto* denominator = reinterpret_cast<float2*>(context.scratch.denominators + index);
      if (lane() % 4 == 0 && first_column<V>(consumer) == 0)
        store_relaxed_gpu(*denominator, {totals[half].top, totals[half].sum});
      auto* to =
          reinterpret_cast<float2*>(context.scratch.sums + size_t{index} * V::kValueDim + first_column<V>(consumer)) +
          lane() % 4;
#pragma unroll
      for (uint32_t i = 2 * half; i < V::kColumns / 2; i += 4) {
        store_relaxed_gpu(to[i / 4 * 4], {__fadd_rn(sums[i], 0), __fadd_rn(sums[i + 1], 0)});
      }
    }
    __syncwarp();
  }
}

// Writes `count` of a warp's 8 rows, each from four lanes' accumulators to where those lanes say. They pass through
// shared memory to become whole vectors: as they lie in the registers, they would cross PCIe 16 bytes a packet.
template <typename V, DType kType>
ATTND_DEVICE void write_rows(float (&x)[V::kColumns / 4], std::byte* to, uint32_t count, uint32_t dims,
                             std::byte* rows) {
  const auto at = [&](uint32_t row, uint32_t dim) {  // swizzled against bank conflicts
    return rows + row * V::kColumns * size_of(kType) + (dim * size_of(kType) ^ row * 8 * size_of(kType) % 128);
  };
  saturate_all<kType>(x);
#pragma unroll
  for (uint32_t i = 0; i < V::kColumns / 4; i += 2)
    store_pair<kType>(at(lane() / 4, i * 4 + lane() % 4 * 2), x[i], x[i + 1]);
  __syncwarp();

#pragma unroll 4
  for (uint32_t row = 0; row < count; ++row) {
    std::byte* vector = from_lane(to, 4 * row);
#pragma unroll
    for (uint32_t quad = 0; quad < Vector<V::kColumns>::kQuads; ++quad) {
      const uint32_t dim = Vector<V::kColumns>::dim(4 * quad);
      if (dim < dims) copy_quad<kType>(vector + dim * size_of(kType), at(row, dim));
    }
  }
  __syncwarp();
}

// The query tile must be free.
template <typename V>
ATTND_DEVICE void write_outputs(const Context& context, const Task& task, Consumer consumer,
                                const Denominator (&totals)[2], const float (&sums)[V::kColumns / 2],
                                std::byte* query_tile) {
  const uint32_t column = first_column<V>(consumer);
  const uint32_t dims = context.layout.v_dim - min(context.layout.v_dim, column);
  const Share<V> share(task, consumer);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    if (share.in_warp() <= 8 * half) break;
    const uint32_t count = min(share.in_warp() - 8 * half, 8U);
    const Query query = locate(context, task, share.query_at(accumulator_row(half)));
    const bool speaks = lane() % 4 == 0 && lane() / 4 < count && column == 0;
    const float factor = conclude<V>(context, task, query, totals[half], speaks);
    float x[V::kColumns / 4];
#pragma unroll
    for (uint32_t i = 0; i < V::kColumns / 4; ++i) x[i] = normalised(sums[i / 2 * 4 + 2 * half + i % 2], factor);
    with_format<V>(task.step.output_dtype, [&]<DType kType>(Format<kType>) {
      write_rows<V, kType>(x, out_of<V>(context, task, query) + column * size_of(kType), count, dims,
                           warp_rows<V>(query_tile) + kWarpQueries * column * size_of(V::kOperand));
    });
  }
}

}  // namespace attnd::cuda
