// Attention of up to 64 queries over a run of tiles, by one warpgroup. Decode and extend are both this.
//
// Decode leaves most rows of each product idle. That costs nothing: a tile takes a third as long to multiply as to
// arrive from memory.
#pragma once

#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/attention/block/tile_source.cuh"
#include "attnd/kernels/cuda/attention/ops/results.cuh"
#include "attnd/kernels/cuda/ptx/wgmma.cuh"

namespace attnd::cuda {

// A thread's share of the two products of a tile.
template <typename V>
struct Products {
  static constexpr uint32_t kScores = Softmax<V>::kScores;

  float scores[kScores];
  uint32_t weights[kScores / 2];  // in pairs
  float sums[V::kDim / 2];

  ATTND_DEVICE Products() {
#pragma unroll
    for (uint32_t i = 0; i < V::kDim / 2; ++i) sums[i] = 0;
  }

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

  template <uint32_t kLeftRunning>
  ATTND_DEVICE void finish_scoring() {
    wait_for_products<kLeftRunning>();
    pin(scores);
  }

  ATTND_DEVICE void finish_summing() {
    wait_for_products<0>();
    pin(sums);
    pin(weights);
  }

  ATTND_DEVICE void round_weights() {
#pragma unroll
    for (uint32_t i = 0; i < kScores / 2; ++i) weights[i] = pack<V::kOperand>(scores[2 * i], scores[2 * i + 1]);
  }

  ATTND_DEVICE void decay_sums(const float (&decay)[2]) {
    if (__all_sync(kAllLanes, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (uint32_t i = 0; i < V::kDim / 2; ++i) sums[i] *= decay[half_of(i)];
  }
};

template <typename V, typename KeyReader, typename ValueReader>
ATTND_DEVICE void attend(const Context& context, const Task& task, Consumer consumer, std::byte* query_tile,
                         KeyReader& keys, ValueReader& values) {
  Softmax<V> softmax(task, consumer);
  const Owner owner = uniform(task.owner);
  const uint32_t releases = owner == kBoth ? 1 : kConsumers;
  const uint32_t end = uniform(task.item.end);
  uint32_t start = uniform(task.item.begin) / V::kTileTokens * V::kTileTokens;
  keys.seek(task);
  values.seek(task);
  const bool is_dry_run = V::kOnViews && uniform(task.is_dry_run);
  const auto release = [&](auto& ring) {
    if (!is_dry_run) ring.release(releases);
  };
  const auto acquire = [&](auto& ring, uint32_t tile_start) -> const std::byte* {
    if (is_dry_run) return query_tile;
    const std::byte* tile = ring.acquire(owner);
    const bool maybe_gathered =
        softmax.is_edge(tile_start) || (V::kOnViews ? !copies_runs<V>(context) : !context.layout.swizzled());
    if (!V::kWidens && maybe_gathered) show_shared_to_async_proxy();
    return tile;
  };

  // The queries.
  float units[2] = {1, 1};
  if (!is_dry_run) QueryLoader<V>(context, task, Share(task, consumer), query_tile).load(units);
  softmax.scale_by(units);
  consumer.sync();
  if (task.starts_command) mark<V>(context, abi::kQueriesIn);

  // The first tile's weights.
  Products<V> products;
  float decay[2];
  const std::byte* first_keys = acquire(keys, start);
  if (task.starts_command) mark<V>(context, abi::kFirstKeysIn);
  products.start_scoring(query_tile, first_keys);
  products.template finish_scoring<0>();
  release(keys);
  softmax.weigh(products.scores, start, decay);
  products.round_weights();

  // Each later tile is weighed while the one before it is summed.
  for (start += V::kTileTokens; start < end; start += V::kTileTokens) {
    const std::byte* key_tile = acquire(keys, start);
    products.start_scoring(query_tile, key_tile);
    products.start_summing(acquire(values, start - V::kTileTokens));

    products.template finish_scoring<1>();
    release(keys);
    softmax.weigh(products.scores, start, decay);
    products.finish_summing();
    release(values);
    products.round_weights();
    products.decay_sums(decay);
  }

  // The last tile's sum.
  products.start_summing(acquire(values, start - V::kTileTokens));
  products.finish_summing();
  release(values);
  mark<V>(context, abi::kStreamed);
  consumer.sync();  // every warp's products have finished with the query tile
  if (task.item.partial != abi::kNone) {
    write_partials<V>(context, task, consumer, softmax, products.sums);
  } else {
    write_outputs<V>(context, task, consumer, softmax, products.sums, query_tile);
  }
}

}  // namespace attnd::cuda
