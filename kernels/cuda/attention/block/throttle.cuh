// How far a block's copies of tiles run ahead of their landing.
//
// A little over 32 KiB an SM keeps the memory busy. More only queues, and slows every other load and fence. But then an
// SM's share of the bandwidth follows its bytes in flight, so one that has fallen behind the rest may use all its
// slots.
#pragma once

#include "attnd/kernels/cuda/attention/block/tile_ring.cuh"

namespace attnd::cuda {

template <typename V>
class Throttle {
 public:
  // Waits until another tile may be copied.
  ATTND_DEVICE void admit(const Context& context, const Task& task) {
    const uint32_t phase = from_lane(recent_, kLag - 1);
    // With FP8, the loader has no time to spare for tickets.
    const bool is_behind = !V::kWidens && count_tile(context, task);
    if (phase != 0 && !is_behind) static_cast<Barrier*>(__cvta_shared_to_generic(phase & ~1U))->wait(phase & 1);
  }

  // Called for every tile, with its keys, which the tile kLag after it must wait for.
  ATTND_DEVICE void follow(const TileToFill& keys) {
    recent_ = __shfl_up_sync(kAllLanes, recent_, 1);
    if (lane() == 0) recent_ = keys.full.address() | keys.parity;
  }

  // For when the next tiles may take the slots of the last ones.
  ATTND_DEVICE void forget_tiles() { recent_ = 0; }

  ATTND_DEVICE void end_command() { tiles_ = ticket_ = 0; }

 private:
  static constexpr uint32_t kLag = std::max((32 << 10) / (V::kTileTokens * V::kCacheVectorBytes), 1U);
  static_assert(kLag <= (V::kWidens ? V::kFP8Slots : V::kKeySlots), "or a barrier moves on before it is looked at");
  // After every lap of this many tiles a block draws a ticket, which tells it how many laps all blocks have done.
  static constexpr uint32_t kLap = 4 * kLag;

  // Returns whether the last lap's ticket was in its later half.
  ATTND_DEVICE bool count_tile(const Context& context, const Task& task) {
    const bool is_late = uniform(ticket_) >= max(tiles_ / kLap, 1U) * gridDim.x - gridDim.x / 2;
    // The compiler would make an atomicAdd wait for its result here.
    if (++tiles_ % kLap == 0 && lane() == 0) ticket_ = atomicInc(&context.tickets[task.slot<V>()].count, INT32_MAX);
    return is_late;
  }

  uint32_t recent_ = 0;  // lane i has the barrier and the parity of the tile i before the last
  uint32_t tiles_ = 0;   // in this command
  uint32_t ticket_ = 0;  // lane 0's
};

}  // namespace attnd::cuda
