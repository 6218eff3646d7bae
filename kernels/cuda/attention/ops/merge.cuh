// Joins the partial results of queries whose positions were cut into pieces. The pieces are taken in their order.
#pragma once

#include "attnd/kernels/cuda/attention/ops/pieces.cuh"
#include "attnd/kernels/cuda/attention/ops/results.cuh"

namespace attnd::cuda {

// The time goes in trips to L2, so a warp loads kQueries x kPieces results at once.
template <typename V, uint32_t kQueries, uint32_t kPieces>
ATTND_DEVICE void merge_in_batches(const Context& context, const Task& task, Mergers<V> mergers) {
  const abi::Item& item = task.item;
  const bool is_strict = uniform(item.cuts != abi::Cuts::kNone);
  for (uint32_t first_query = mergers.own; first_query < item.queries; first_query += kQueries * mergers.count) {
    Query queries[kQueries];
    Denominator totals[kQueries];
    Vector<Mergers<V>::kColumns> sums[kQueries] = {};
#pragma unroll
    for (uint32_t q = 0; q < kQueries; ++q) {
      queries[q] = locate(context, task, min(first_query + q * mergers.count, item.queries - 1));
      totals[q] = kEmptyDenominator;
    }

    for (uint32_t first_piece = 0; first_piece < item.pieces; first_piece += kPieces) {
      Pieces<V, kPieces> batch[kQueries];
#pragma unroll
      for (uint32_t q = 0; q < kQueries; ++q)
        batch[q].select(context, task, first_query + q * mergers.count, first_piece, mergers.first_column);
      for (bool are_written = false; !__all_sync(kAllLanes, are_written);) {
#pragma unroll
        for (auto& pieces : batch) pieces.load();
        are_written = true;
#pragma unroll
        for (const auto& pieces : batch) are_written &= pieces.are_written();
      }
      if (is_strict) {
#pragma unroll
        for (uint32_t q = 0; q < kQueries; ++q) batch[q].fold_into(totals[q], sums[q]);
      } else {
#pragma unroll
        for (uint32_t q = 0; q < kQueries; ++q) batch[q].add_to(totals[q], sums[q]);
      }
    }

    mark<V>(context, abi::kMerged);
    with_format<V>(task.step.output_dtype, [&]<DType kType>(Format<kType>) {
#pragma unroll
      for (uint32_t q = 0; q < kQueries; ++q) {
        if (first_query + q * mergers.count >= item.queries) break;
        const float factor =
            conclude<V>(context, task, queries[q], totals[q], lane() == 0 && mergers.first_column == 0);
#pragma unroll
        for (float& x : sums[q].x) x = normalised(x, factor);
        const uint32_t column = min(mergers.first_column, context.layout.v_dim);
        sums[q].template write<kType>(out_of<V>(context, task, queries[q]) + column * size_of(kType), 0,
                                      context.layout.v_dim - column);
      }
    });
  }
}

template <typename V>
ATTND_DEVICE void merge(const Context& context, const Task& task, Consumer consumer) {
  const Mergers<V> mergers(task, consumer);
  constexpr uint32_t kQuads = Vector<Mergers<V>::kColumns>::kQuads;
  constexpr uint32_t kFewPieces = 4;
  if (task.item.pieces > kFewPieces) {
    merge_in_batches<V, 1, 18 / kQuads>(context, task, mergers);
  } else if (task.item.queries > mergers.count) {
    merge_in_batches<V, 4 / kQuads, kFewPieces>(context, task, mergers);
  } else {
    merge_in_batches<V, 1, kFewPieces>(context, task, mergers);
  }
  erase_pieces<V>(context, task, mergers);
}

}  // namespace attnd::cuda
