// Attention of up to 64 queries over a run of tiles, by one warpgroup. Decode and extend are both this.
//
// Decode leaves most rows of each product idle. That costs nothing: a tile takes a third as long to multiply as to
// arrive from memory.
//
// Where the consumers split the columns, both run this for the same queries, and only the first scores.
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
  typename Softmax<V>::Weights weights;
  typename Softmax<V>::Sums sums;

  // The weights too, and scores that are yet to be made, so that their registers are free until then.
  ATTND_DEVICE void clear() {
    if constexpr (V::kSplitsColumns) {
#pragma unroll
      for (float& score : scores) score = 0;
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll
    for (uint32_t& pair : weights) pair = 0;
    pin(sums);
    pin(weights);
  }

  // scores = queries . keys
  ATTND_DEVICE void start_scoring(const std::byte* query_tile, const std::byte* key_tile) {
    const Descriptor queries(query_tile, V::kOperandVectorBytes);
    const Descriptor keys(key_tile, V::kOperandVectorBytes);
    pin(scores);
    begin_products();
    multiply_by_columns<V::kOperand, V::kTileTokens, false>(scores, queries.at(0), keys.at(0));
#pragma unroll
    for (uint32_t dim = 16; dim < V::kKeyDim; dim += 16) {
      const uint32_t offset = abi::swizzled_offset(0, 2 * dim, V::kOperandVectorBytes);
      multiply_by_columns<V::kOperand, V::kTileTokens, true>(scores, queries.at(offset), keys.at(offset));
    }
    commit_products();
  }

  // sums += weights . values
  ATTND_DEVICE void start_summing(const std::byte* value_tile, uint32_t first_column) {
    constexpr uint32_t kWidth = V::kColumns < 128 ? V::kColumns : 128;
    constexpr uint32_t kVectorBytes = V::operand_bytes(abi::kValue);
    const Descriptor values(value_tile + abi::swizzled_offset(0, 2 * first_column, kVectorBytes), kVectorBytes);
    pin(sums);
    pin(weights);
    begin_products();
#pragma unroll
    for (uint32_t token = 0; token < V::kTileTokens; token += 16) {
#pragma unroll
      for (uint32_t dim = 0; dim < V::kColumns; dim += kWidth) {
        const uint32_t offset = abi::swizzled_offset(token, 2 * dim, kVectorBytes);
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

// For a piece that ends at `cut`, before its item does.
template <typename V>
ATTND_DEVICE void put_piece_aside(const Context& context, const Task& task, Consumer consumer, uint32_t cut,
                                  const Softmax<V>& softmax, typename Softmax<V>::Sums& sums, Fold<V>& fold) {
  const abi::Item& item = task.item;
  Denominator totals[] = {softmax.total(0), softmax.total(1)};
  const uint32_t pieces_before = abi::pieces_in(item.begin, cut) - 1;
  if (item.cuts == abi::Cuts::kApart) {
    write_partials<V>(context, task, consumer, item.partial + pieces_before * item.stride, totals, sums);
  } else if (Share<V>(task, consumer).in_warp() != 0) {
    pieces_before == 0 ? fold.start_with(totals, sums) : fold.add(totals, sums);
  }
}

template <typename V, typename KeyReader, typename ValueReader>
ATTND_DEVICE void attend(const Context& context, const Task& task, Consumer consumer, Shared<V>& shared,
                         KeyReader& keys, ValueReader& values) {
  const abi::Item& item = task.item;
  std::byte* const query_tile = shared.query_tiles[V::kSplitsColumns ? 0 : consumer.number];
  Softmax<V> softmax(context, task, consumer);
  const Owner owner = V::kSplitsColumns ? kBoth : uniform(task.owner);
  const bool scores = first_column<V>(consumer) == 0;
  const uint32_t releases = owner == kBoth ? 1 : kConsumers;
  const uint32_t end = uniform(item.end);
  uint32_t start = uniform(item.begin) / V::kTileTokens * V::kTileTokens;
  uint32_t cut = uniform(item.cuts == abi::Cuts::kNone ? 0 : abi::piece_end(start));  // the next, or 0
  keys.seek(task);
  values.seek(task);
  const bool is_dry_run = V::kOnViews && uniform(task.is_dry_run);
  const auto release_keys = [&] {
    if (!is_dry_run) V::kLatent ? keys.pass() : keys.release(V::kSplitsColumns ? kConsumers : releases);
  };
  const auto release_values = [&] {
    if (!is_dry_run) values.release(releases);
  };
  const auto acquire = [&](auto& ring, uint32_t tile_start) -> const std::byte* {
    if (is_dry_run) return query_tile;
    const std::byte* tile = ring.acquire(owner);
    const bool maybe_gathered =
        softmax.is_edge(tile_start) || (V::kOnViews ? !copies_runs<V>(context) : !pool_of<V>(context).swizzled());
    if (!V::kConverts && maybe_gathered) show_shared_to_async_proxy();
    return tile;
  };

  // The queries. Where they are both consumers', the second says when its last results have left their tile.
  float units[2] = {1, 1};
  if (V::kSplitsColumns && scores) consumer.wait_for_turn();
  if (!is_dry_run && scores) QueryLoader<V>(context, task, Share<V>(task, consumer), query_tile).load(units);
  softmax.scale_by(units);
  Consumer::sync();
  if (task.starts_command) mark<V>(context, abi::kQueriesIn);

  Fold<V> fold(context, consumer);
  if (borrows_slots<V>(item)) {
    std::byte* const slots[] = {keys.borrow(), values.borrow()};
    fold.move_to(consumer.number == 0 ? slots[0] : slots[1]);
  }

  Products<V> products;
  const auto score_tile = [&] {
    if (!scores) return;
    const std::byte* tile = acquire(keys, start);
    if (task.starts_command && start <= item.begin) mark<V>(context, abi::kFirstKeysIn);
    products.start_scoring(query_tile, tile);
    products.finish();
    release_keys();
  };
  const auto sum_tile = [&] {
    products.start_summing(acquire(values, start), first_column<V>(consumer));
    products.finish_sum();
    release_values();
  };

  const auto end_piece_at_cut = [&] {
    if (start != cut) [[likely]]
      return;
    put_piece_aside<V>(context, task, consumer, cut, softmax, products.sums, fold);
    softmax.restart();
    products.clear();
    cut = abi::piece_end(cut);
  };

  products.clear();
  score_tile();
  for (;;) {
    if (scores) softmax.weigh(products.scores, start, products.weights, products.sums);
    if constexpr (V::kSplitsColumns) {
      scores ? softmax.hand_over(products.weights, shared.handoff)
             : softmax.take_over(shared.handoff, products.weights, products.sums);
    }
    if (start + V::kTileTokens >= end) break;

    if constexpr (V::kSplitsColumns) {
      // With so few slots, one must not be held while the next tile lands.
      sum_tile();
      start += V::kTileTokens;
      end_piece_at_cut();
      score_tile();
    } else {
      // The next tile is scored right behind this one's sum. While it is weighed, the tensor cores are the other
      // consumer's.
      if (owner == kBoth) consumer.wait_for_turn();
      products.start_summing(acquire(values, start), 0);
      start += V::kTileTokens;
      products.start_scoring(query_tile, acquire(keys, start));
      if (owner == kBoth) consumer.pass_turn();
      wait_for_products<1>();  // the sum
      release_values();
      products.finish();
      release_keys();
      end_piece_at_cut();
    }
  }

  sum_tile();
  mark<V>(context, abi::kStreamed);

  // The results.
  Denominator totals[] = {softmax.total(0), softmax.total(1)};
  if (item.cuts == abi::Cuts::kFolded && abi::has_several_pieces(item)) [[unlikely]] {
    if (Share<V>(task, consumer).in_warp() != 0) fold.add(totals, products.sums);
    if (borrows_slots<V>(item)) {
      show_shared_to_async_proxy();
      keys.give_back();
      values.give_back();
    }
  }
  Consumer::sync();  // every warp's products have finished with the query tile
  if (item.partial == abi::kNone) {
    write_outputs<V>(context, task, consumer, totals, products.sums, query_tile);
  } else {
    const uint32_t last_result = item.partial + (abi::results_of(item) - 1) * item.stride;
    write_partials<V>(context, task, consumer, last_result, totals, products.sums);
  }
  if (!scores) consumer.pass_turn();
}

}  // namespace attnd::cuda
