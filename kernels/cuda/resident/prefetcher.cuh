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
    most_tiles_ = kMostBytes / (2 * kTile * kVectorBytes);
    due_ = nanoseconds();
    is_out_ = true;
    take_item(blockIdx.x);
  }

  // Fetches a few tokens, if they are due.
  ATTND_DEVICE void advance() {
    if (tiles_ >= most_tiles_ || static_cast<int32_t>(uniform(static_cast<uint32_t>(nanoseconds()) - due_)) < 0) return;
    due_ += 2 * kLongestRun * kVectorBytes / kBytesANanosecond;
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
  static constexpr uint32_t kVectorBytes = V::kCacheVectorBytes;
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
      const std::byte* keys = launch_.pool + layout.side_offset(guess_.layer, page, prefetched.item.head, abi::kKey) +
                              layout.slot_offset(position, 0);
      if (keeps) {
        origins[position % kTile >> run_shift(launch_)] = PrefetchedTiles<V>::origin_of(launch_, keys);
        prefetched.landed.expect(2 * run * kVectorBytes);
      }
#pragma unroll
      for (const abi::Side side : {abi::kKey, abi::kValue}) {
        const std::byte* from = keys + side * layout.side_bytes();
        std::byte* to = shared_.loaded_tile(side, tile) + V::landing_offset(position % kTile);
        keeps ? copy_bulk(to, from, run * kVectorBytes, prefetched.landed, l2_policy(/*read_once=*/true))
              : prefetch_to_l2(from, run * kVectorBytes);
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
