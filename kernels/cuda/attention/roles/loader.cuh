// The loader: a warp that keeps the tile rings full. It needs no q, and runs on from one task and command to the next.
#pragma once

#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/attention/block/throttle.cuh"
#include "attnd/kernels/cuda/attention/block/tile_source.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

template <typename V, typename KeyWriter, typename ValueWriter>
class Loader {
 public:
  ATTND_DEVICE Loader(const Context& context, Shared<V>& shared, KeyWriter keys, ValueWriter values)
      : context_(context), shared_(shared), keys_(keys), values_(values) {}

  ATTND_DEVICE void run() {
    shared_.queue.read([&](Task& task) {
      if (task.loads_tiles<V>()) load_tiles(task);
      if (task.ends_command) throttle_.end_command();
    });
  }

 private:
  static constexpr uint32_t kTile = V::kTileTokens;
  static constexpr uint32_t kKeyBytes = V::cache_bytes(abi::kKey);
  static constexpr uint32_t kValueBytes = V::cache_bytes(abi::kValue);

  ATTND_DEVICE void load_tiles(Task& task) {
    const abi::Item& item = task.item;
    TileSource<V> source(context_, task, shared_.pages);
    const uint32_t old_end = item.appends ? min(max(item.position, item.begin), item.end) : item.end;
    const bool is_gathered = !copies_runs<V>(context_);
    owner_ = task.owner;
    is_slice_ = item.queries == abi::kNarrowQueries;
    uint32_t tile = 0;
    const uint32_t guessed_tiles = task.guessed_tiles;
    if (!V::kOnViews) shared_.prefetched.landed.wait(task.prefetch_parity);
    keys_.seek(task);
    values_.seek(task);
    if (borrows_slots<V>(item)) {
      keys_.lend();
      values_.lend();
    }

    source.for_each_tile([&] {
      const uint32_t start = source.start();
      if (is_gathered || source.held().begin != start || start + kTile > old_end) {
        if constexpr (V::kPacked) {
          copy_edge_tile(task, source, old_end);
        } else {
          assemble_tile(task, source, old_end);
        }
      } else if (!V::kOnViews && tile < guessed_tiles && was_guessed(source, task.tiles_before + tile)) {
        const TileToFill keys = keys_.acquire(reader());
        keys.full.arrive_as_warp();
        throttle_.follow(keys);
        acquire_values(keys).full.arrive_as_warp();
      } else {
        copy_tile(task, source);
      }
      ++tile;
    });
    if (borrows_slots<V>(item)) throttle_.forget_tiles();
  }

  // For a tile that is all old tokens, in runs.
  ATTND_DEVICE void copy_tile(const Task& task, const TileSource<V>& source) {
    const Range all = {0, kTile};
    const TileToFill keys = keys_.acquire(reader());
    if (!is_wide()) throttle_.admit(context_, task);
    copy_runs(source, all, keys, abi::kKey);
    keys.full.arrive_as_warp_expecting(kTile * kKeyBytes);

    const TileToFill values = acquire_values(keys);
    copy_runs(source, all, values, abi::kValue);
    values.full.arrive_as_warp_expecting(kTile * kValueBytes);
    throttle_.follow(keys);
  }

  // For any other. Whole runs of old tokens go by bulk copy, and the rest is gathered, the new tokens last.
  ATTND_DEVICE void assemble_tile(Task& task, const TileSource<V>& source, uint32_t old_end) {
    const uint32_t start = source.start();
    const Range held = source.held();
    const Range fresh = {min(max(old_end, held.begin), held.end), held.end};
    const uint32_t run = run_tokens(context_);
    Range bulk = {(held.begin + run - 1) & -run, fresh.begin & -run};
    if (!copies_runs<V>(context_) || bulk.end < bulk.begin) bulk = {held.begin, held.begin};

    const TileToFill keys = keys_.acquire(reader());
    const TileToFill values = acquire_values(keys);
    if (!is_wide() && copies_runs<V>(context_)) throttle_.admit(context_, task);
    throttle_.follow(keys);
    copy_runs(source, {bulk.begin - start, bulk.end - start}, keys, abi::kKey);
    copy_runs(source, {bulk.begin - start, bulk.end - start}, values, abi::kValue);
    source.clear_others(keys.bytes, values.bytes);

    const bool is_whole = fresh.begin - held.begin == kTile && (!V::kOnViews || run < kShortestRun);
    if (is_whole) source.gather_all(keys.bytes, values.bytes);
#pragma unroll 1
    for (uint32_t part = 0; !is_whole && part < 3; ++part) {
      const Range range = part == 0 ? Range{held.begin, bulk.begin} : part == 1 ? Range{bulk.end, fresh.begin} : fresh;
      if (part == 2 && fresh.begin < fresh.end) task.appended.wait(task.parity);
      source.gather(range, keys.bytes, values.bytes);
    }
    keys.full.expect_chunks();
    values.full.expect_chunks();
    keys.full.arrive_as_warp_expecting((bulk.end - bulk.begin) * kKeyBytes);
    values.full.arrive_as_warp_expecting((bulk.end - bulk.begin) * kValueBytes);
  }

  // The same for a packed pool, whose restorer drops the tokens that are not the item's. So whole runs will do.
  ATTND_DEVICE void copy_edge_tile(Task& task, const TileSource<V>& source, uint32_t old_end) {
    const uint32_t start = source.start();
    const Range held = source.held();
    const uint32_t run = run_tokens(context_);
    const Range runs = {(held.begin & -run) - start, ((held.end + run - 1) & -run) - start};
    const uint32_t first_fresh = old_end < held.end ? (max(old_end, held.begin) & -run) - start : runs.end;

    const TileToFill keys = keys_.acquire(reader());
    const TileToFill values = acquire_values(keys);
    if (!is_wide()) throttle_.admit(context_, task);
    throttle_.follow(keys);
    copy_runs(source, {runs.begin, first_fresh}, keys, abi::kKey);
    copy_runs(source, {runs.begin, first_fresh}, values, abi::kValue);
    if (first_fresh < runs.end) {
      task.appended.wait(task.parity);
      show_global_to_async_proxy();
      copy_runs(source, {first_fresh, runs.end}, keys, abi::kKey);
      copy_runs(source, {first_fresh, runs.end}, values, abi::kValue);
    }
    keys.full.arrive_as_warp_expecting((runs.end - runs.begin) * kKeyBytes);
    values.full.arrive_as_warp_expecting((runs.end - runs.begin) * kValueBytes);
  }

  // `tokens` count from the tile's start.
  ATTND_DEVICE void copy_runs(const TileSource<V>& source, Range tokens, const TileToFill& tile, abi::Side side) const {
    const uint32_t token = source.own_token();
    if (token < tokens.begin || token >= tokens.end) return;
    source.copy_run(side, tile.bytes, tile.full, l2_policy(/*read_once=*/!is_wide()));
  }

  // Whether the prefetcher has put the tile in hand, which is that one of the cycle, in its slot.
  ATTND_DEVICE bool was_guessed(const TileSource<V>& source, uint32_t tile) const {
    const uint32_t* origins = shared_.prefetched.origins[tile % PrefetchedTiles<V>::kTiles];
    const bool differs = source.own_token() < kTile &&
                         origins[lane()] != PrefetchedTiles<V>::origin_of(context_, source.own_run(abi::kKey));
    if (__any_sync(kAllLanes, differs)) return false;
    if (lane() == 0) add_relaxed_gpu(*context_.used_prefetches, 1);
    return true;
  }

  // Latent values are in the keys' tile, which is therefore full once the loader has arrived for both.
  ATTND_DEVICE TileToFill acquire_values(const TileToFill& keys) {
    return V::kLatent ? keys : values_.acquire(reader());
  }

  // The tensor cores pace a wide item, and other blocks are likely to read its tiles too.
  ATTND_DEVICE bool is_wide() const { return V::kSplitsColumns ? is_slice_ : owner_ == kBoth; }

  ATTND_DEVICE Owner reader() const { return V::kWidens ? kBoth : V::kPacked ? kRestorer : owner_; }

  const Context& context_;
  Shared<V>& shared_;
  KeyWriter keys_;
  ValueWriter values_;
  Throttle<V> throttle_;
  // Of the task in hand.
  Owner owner_;
  bool is_slice_;  // it has as many queries as split columns allow
};

template <typename V>
ATTND_DEVICE void run_loader(const Context& context, Shared<V>& shared) {
  if constexpr (V::kWidens) {
    Loader(context, shared, TileWriter(shared.fp8(abi::kKey)), TileWriter(shared.fp8(abi::kValue))).run();
  } else {
    Loader(context, shared, TileWriter(shared.keys()), TileWriter(shared.values())).run();
  }
}

}  // namespace attnd::cuda
