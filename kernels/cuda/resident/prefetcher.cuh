// The prefetcher: what the dispatcher's warp does between polls of an empty ring. It fetches the block's first tiles of
// the step that the host expects next, into shared memory as far as that goes, and then into L2.
#pragma once

#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"
#include "attnd/kernels/cuda/resident/launch.h"

namespace attnd::cuda {

template <typename V>
class Prefetcher {
 public:
  ATTND_DEVICE Prefetcher(const Launch& launch, Shared<V>& shared) : launch_(launch), shared_(shared) {}

  // Every command must be complete. The block's next tile will be number `next_tile` of the cycle.
  ATTND_DEVICE void start(abi::Guess guess, uint32_t next_tile) {
    await_landing();
    guess_ = guess;
    first_tile_ = next_tile;
    tiles_ = 0;
    most_tiles_ = kMostBytes / (kTile * kTokenBytes);
    due_ = nanoseconds();
    is_out_ = true;
    take_item(blockIdx.x);
  }

  // Fetches a few tokens, if they are due.
  ATTND_DEVICE void advance() {
    if (tiles_ >= most_tiles_ || static_cast<int32_t>(uniform(static_cast<uint32_t>(nanoseconds()) - due_)) < 0) return;
    due_ += kLongestRun * kTokenBytes / kBytesANanosecond;
    const abi::Item& item = shared_.prefetched.item;
    const uint32_t start = position_ / kTile * kTile;
    const bool keeps = tiles_ < PrefetchedTiles<V>::kTiles && run_tokens(launch_) >= kShortestRun &&
                       start >= item.begin && start + kTile <= min(item.end, item.appends ? item.position : item.end);
    fetch(keeps);

    position_ += kLongestRun;
    if (position_ % kTile != 0) return;
    if (keeps && lane() == 0) add_relaxed_gpu(launch_.relay->look_ahead.guessed_tiles, 1);
    ++tiles_;
    if (position_ >= item.end) take_item(item.next);
  }

  // Returns how many of the next tiles' slots it has been through.
  ATTND_DEVICE uint32_t stop() {
    if (!is_out_) return 0;
    is_out_ = false;
    most_tiles_ = 0;
    parity_ ^= 1;
    shared_.prefetched.landed.arrive_as_warp();
    return min(tiles_, PrefetchedTiles<V>::kTiles);
  }

  // Of the phase that ends when all that it fetched before it last stopped has landed.
  ATTND_DEVICE uint32_t parity() const { return parity_; }
  ATTND_DEVICE void await_landing() { shared_.prefetched.landed.wait(parity_); }

 private:
  static constexpr uint32_t kTile = V::kTileTokens;
  static constexpr uint32_t kTokenBytes = V::cache_bytes(abi::kKey) + V::cache_bytes(abi::kValue);
  // A block's share of shared memory and L2 together. Beyond it, little more is gained.
  static constexpr uint32_t kMostBytes = 640 << 10;
  // And of the memory's speed. Going no faster leaves no queue for a step that it did not expect to wait behind.
  static constexpr uint32_t kBytesANanosecond = 23;

  ATTND_DEVICE uint32_t plan_word(int32_t index) const {
    return __ldcg(reinterpret_cast<const uint32_t*>(launch_.arena + guess_.plan) + index);
  }

  ATTND_DEVICE void take_item(uint32_t index) {
    constexpr uint32_t kWords = sizeof(abi::Item) / sizeof(uint32_t);
    abi::Item& item = shared_.prefetched.item;
    __syncwarp();
    if (index != abi::kNone) put_word(item, plan_word(index * kWords + lane() % kWords));
    __syncwarp();
    position_ = item.begin / kTile * kTile;
    if (index == abi::kNone || item.op != abi::Op::kAttend) most_tiles_ = 0;
  }

  // The kLongestRun tokens at `position_`, a run a lane.
  ATTND_DEVICE void fetch(bool keeps) {
    const abi::PoolLayout layout = pool_of<V>(launch_);
    PrefetchedTiles<V>& prefetched = shared_.prefetched;
    const uint32_t tile = first_tile_ + tiles_;
    const uint32_t run = run_tokens(launch_);
    const uint32_t position = position_ + lane() * run;
    uint32_t* origins = prefetched.origins[tile % PrefetchedTiles<V>::kTiles];
    if (!keeps && tiles_ < PrefetchedTiles<V>::kTiles && lane() == 0) origins[0] = abi::kNone;

    if (lane() * run < kLongestRun && position + run > prefetched.item.begin && position < prefetched.item.end) {
      const uint32_t page = plan_word(prefetched.item.table + (position >> layout.page_shift));
      const auto run_of = [&](abi::Side side) {
        return launch_.pool + layout.side_offset(guess_.layer, page, prefetched.item.head, side) +
               layout.slot_offset(position, 0, side);
      };
      if (keeps) {
        origins[position % kTile >> run_shift(launch_)] = PrefetchedTiles<V>::origin_of(launch_, run_of(abi::kKey));
        prefetched.landed.expect(run * kTokenBytes);
      }
#pragma unroll
      for (const abi::Side side : {abi::kKey, abi::kValue}) {
        const uint32_t bytes = run * V::cache_bytes(side);
        if (V::cache_bytes(side) == 0) break;
        std::byte* to = shared_.loaded_tile(side, tile) + V::landing_offset(position % kTile, side);
        keeps ? copy_bulk(to, run_of(side), bytes, prefetched.landed, l2_policy(/*read_once=*/true))
              : prefetch_to_l2(run_of(side), bytes);
      }
    }
    __syncwarp();
  }

  const Launch& launch_;
  Shared<V>& shared_;
  abi::Guess guess_;
  uint32_t first_tile_;
  uint32_t tiles_ = 0;
  uint32_t most_tiles_ = 0;
  uint32_t position_;
  uint32_t due_;  // the clock's low bits
  uint32_t parity_ = 1;
  bool is_out_ = false;
};

}  // namespace attnd::cuda
