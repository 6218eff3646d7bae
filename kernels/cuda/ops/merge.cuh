// Joins the partial results of queries whose positions were cut into pieces. A warp takes a query, and the pieces in
// their order.
#pragma once

#include "attnd/kernels/cuda/ops/results.cuh"

namespace attnd::cuda {

// The time goes in trips to L2, so a warp loads kQueries x kPieces results at once.
template <typename V, uint32_t kQueries, uint32_t kPieces>
ATTND_DEVICE void merge_in_batches(const Launch& launch, const Task& task) {
  using Mean = Vector<V::kDim>;
  const abi::Item& item = task.item;
  const uint32_t head_dim = launch.layout.head_dim;
  const uint32_t partials = task.in_scratch(launch, item.partial);

  for (uint32_t first_query = warp(); first_query < item.queries; first_query += kQueries * kWarps) {
    Denominator totals[kQueries];
    Mean sums[kQueries] = {};
#pragma unroll
    for (Denominator& total : totals) total = kEmptyDenominator;

    for (uint32_t first_piece = 0; first_piece < item.pieces; first_piece += kPieces) {
      // Lane p has piece p's denominators.
      float2 denominators[kQueries];
      typename Mean::Stored means[kQueries][kPieces];
      const uint32_t pieces = min(item.pieces - first_piece, kPieces);
#pragma unroll
      for (uint32_t q = 0; q < kQueries; ++q) {
        const uint32_t query = first_query + q * kWarps;
        const uint32_t count = query < item.queries ? pieces : 0;
        const auto index = [&](uint32_t p) { return partials + (first_piece + p) * item.stride + query; };
        denominators[q] = lane() < count
                              ? __ldcg(reinterpret_cast<float2*>(launch.scratch.denominators + index(lane())))
                              : float2{kEmptyDenominator.top, 0};
#pragma unroll
        for (uint32_t p = 0; p < kPieces; ++p) {
          const float* mean = launch.scratch.means + size_t{index(p)} * head_dim;
          means[q][p].template load<DType::kF32>(mean, p < count ? head_dim : 0);
        }
      }

#pragma unroll
      for (uint32_t q = 0; q < kQueries; ++q) {
        float top = fmaxf(totals[q].top, denominators[q].x);
#pragma unroll
        for (uint32_t step = 1; step < kPieces; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
        top = from_lane(top, 0);
        const float decay = fast_exp2(totals[q].top - top);
        const float own_weight = denominators[q].y * fast_exp2(denominators[q].x - top);
        totals[q] = {top, __fmul_rn(totals[q].sum, decay)};
#pragma unroll
        for (float& x : sums[q].x) x = __fmul_rn(x, decay);
#pragma unroll
        for (uint32_t p = 0; p < kPieces; ++p) {
          const float weight = from_lane(own_weight, p);
          const Mean mean = Mean::template decoded<DType::kF32>(means[q][p]);
          totals[q].sum += weight;
#pragma unroll
          for (uint32_t i = 0; i < Mean::kSize; ++i) sums[q].x[i] = __fmaf_rn(mean.x[i], weight, sums[q].x[i]);
        }
      }
    }

#pragma unroll
    for (uint32_t q = 0; q < kQueries; ++q) {
      if (first_query + q * kWarps >= item.queries) break;
      const Query query = locate(launch, task, first_query + q * kWarps);
      const float factor = conclude(launch, task, query, totals[q], lane() == 0);
#pragma unroll
      for (float& x : sums[q].x) x *= factor;
      with_format(task.step.output_dtype, [&]<DType kType>(Format<kType>) {
        sums[q].template write<kType>(task.step.out, query.index, head_dim);
      });
    }
  }
}

template <typename V>
ATTND_DEVICE void merge(const Launch& launch, const Task& task) {
  const abi::Item& item = task.item;
  const uint32_t own_queries = (item.queries + kWarps - 1 - warp()) / kWarps;
  for (uint32_t i = lane(); i < own_queries * item.pieces; i += kLanes) {
    await_flag(launch, task, item.partial + i % item.pieces * item.stride + i / item.pieces * kWarps + warp());
  }
  __syncwarp();

  // The choice rests on the row alone, so other rows cannot change its bits.
  constexpr uint32_t kQuads = Vector<V::kDim>::kQuads;
  constexpr uint32_t kFewPieces = 4;
  if (item.pieces <= kFewPieces) {
    merge_in_batches<V, 4 / kQuads, kFewPieces>(launch, task);
  } else {
    merge_in_batches<V, 1, 20 / kQuads>(launch, task);
  }
}

}  // namespace attnd::cuda
