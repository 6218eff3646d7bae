// Attention of up to 64 queries over a run of tiles, by one warpgroup. Decode and extend are both this.
//
// Decode leaves most rows of each product idle. That costs nothing: a tile takes a third as long to multiply as to
// arrive from memory.
#pragma once

#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/attention/block/tile_source.cuh"
#include "attnd/kernels/cuda/attention/ops/results.cuh"
#include "attnd/kernels/cuda/ptx/wgmma.cuh"

namespace attnd::cuda {

// A thread's share of the two products of a tile.
template <typename V>
struct Products {
  typename Softmax<V>::Scores scores;
  typename Softmax<V>::Weights weights = {};
  typename Softmax<V>::Sums sums = {};

  // scores = queries . keys
  ATTND_DEVICE void start_scoring(const std::byte* query_tile, const std::byte* key_tile) {
    const Descriptor queries(query_tile, V::kOperandVectorBytes);
    const Descriptor keys(key_tile, V::kOperandVectorBytes);
    pin(scores);
    begin_products();
    multiply_by_columns<V::kOperand, V::kTileTokens, false>(scores, queries.at(0), keys.at(0));
#pragma unroll
    for (uint32_t dim = 16; dim < V::kDim; dim += 16) {
      const uint32_t offset = abi::swizzled_offset(0, 2 * dim, V::kOperandVectorBytes);
      multiply_by_columns<V::kOperand, V::kTileTokens, true>(scores, queries.at(offset), keys.at(offset));
    }
    commit_products();
  }

  // sums += weights . values
  ATTND_DEVICE void start_summing(const std::byte* value_tile) {
    constexpr uint32_t kWidth = V::kDim < 128 ? V::kDim : 128;
    const Descriptor values(value_tile, V::kOperandVectorBytes);
    pin(sums);
    pin(weights);
    begin_products();
#pragma unroll
    for (uint32_t token = 0; token < V::kTileTokens; token += 16) {
#pragma unroll
      for (uint32_t dim = 0; dim < V::kDim; dim += kWidth) {
        const uint32_t offset = abi::swizzled_offset(token, 2 * dim, V::kOperandVectorBytes);
        multiply_by_rows<V::kOperand, kWidth>(sums + dim / 2, weights + token / 4, values.at(offset));
      }
    }
    commit_products();
  }

  ATTND_DEVICE void finish_sum() {
    wait_for_products<0>();
    pin(sums);
    pin(weights);
  }

  ATTND_DEVICE void finish() {
    finish_sum();
    pin(scores);
  }
};

// What a consumer keeps between the pieces of an item.
struct Progress {
  uint32_t tiles = 0;  // that are done; 0 again once all are
  float factors[2];    // of the Softmax
};

// Does the item's next piece. Without cuts, it is one piece.
template <typename V, typename KeyReader, typename ValueReader>
ATTND_DEVICE void attend(const Context& context, const Task& task, Consumer consumer, std::byte* query_tile,
                         KeyReader& keys, ValueReader& values, Progress& progress) {
  const abi::Item& item = task.item;
  Softmax<V> softmax(task, consumer);
  const Owner owner = uniform(task.owner);
  const uint32_t releases = owner == kBoth ? 1 : kConsumers;
  uint32_t start = uniform(item.begin / V::kTileTokens + progress.tiles) * V::kTileTokens;
  const uint32_t end = uniform(item.cuts == abi::Cuts::kNone ? item.end : min(item.end, abi::piece_end(start)));
  keys.seek(task, progress.tiles);
  values.seek(task, progress.tiles);
  const bool is_dry_run = V::kOnViews && uniform(task.is_dry_run);
  const auto release = [&](auto& ring) {
    if (!is_dry_run) ring.release(releases);
  };
  const auto acquire = [&](auto& ring, uint32_t tile_start) -> const std::byte* {
    if (is_dry_run) return query_tile;
    const std::byte* tile = ring.acquire(owner);
    const bool maybe_gathered =
        softmax.is_edge(tile_start) || (V::kOnViews ? !copies_runs<V>(context) : !pool_of<V>(context).swizzled());
    if (!V::kConverts && maybe_gathered) show_shared_to_async_proxy();
    return tile;
  };

  // The queries.
  const bool is_first = uniform(progress.tiles == 0);
  if (is_first) {
    float units[2] = {1, 1};
    if (!is_dry_run) QueryLoader<V>(context, task, Share(task, consumer), query_tile).load(units);
    for (uint32_t half = 0; half < 2; ++half) progress.factors[half] = Softmax<V>::factor_of(task.step, units[half]);
    consumer.sync();
    if (task.starts_command) mark<V>(context, abi::kQueriesIn);
  }
  softmax.scale_by(progress.factors);

  // The first tile's scores.
  Products<V> products;
  const std::byte* first_keys = acquire(keys, start);
  if (is_first && task.starts_command) mark<V>(context, abi::kFirstKeysIn);
  products.start_scoring(query_tile, first_keys);
  products.finish();
  release(keys);

  // Each later tile is scored right behind the sum of the one before. While it is weighed, the tensor cores are the
  // other consumer's.
  for (;; start += V::kTileTokens) {
    softmax.weigh(products.scores, start, products.weights, products.sums);
    if (start + V::kTileTokens >= end) break;

    products.start_summing(acquire(values, start));
    products.start_scoring(query_tile, acquire(keys, start + V::kTileTokens));
    wait_for_products<1>();  // the sum
    release(values);
    products.finish();
    release(keys);
  }

  // The last tile's sum, while the fold of the pieces before is fetched.
  const bool is_last = end == uniform(item.end);
  const bool is_apart = uniform(item.cuts == abi::Cuts::kApart);
  const bool folds = uniform(!is_apart && !(is_first && is_last) && Share(task, consumer).in_warp() != 0);
  Fold<V> fold(context, consumer);
  if (folds && !is_first) fold.fetch();
  products.start_summing(acquire(values, start));
  products.finish_sum();
  release(values);
  Denominator totals[] = {softmax.total(0), softmax.total(1)};
  if (folds) fold.add(totals, products.sums);

  // The results.
  progress.tiles = is_last ? 0 : end / V::kTileTokens - item.begin / V::kTileTokens;
  if (is_last) {
    mark<V>(context, abi::kStreamed);
    consumer.sync();  // every warp's products have finished with the query tile
  } else if (!is_apart) {
    return;
  }
  if (item.partial == abi::kNone) return write_outputs<V>(context, task, consumer, totals, products.sums, query_tile);
  const uint32_t result = is_apart ? abi::pieces_in(item.begin, end) - 1 : 0;
  write_partials<V>(context, task, consumer, item.partial + result * item.stride, totals, products.sums);
}

}  // namespace attnd::cuda
