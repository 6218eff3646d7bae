// A ring of tiles in shared memory, of keys or of values, with one writer and a changing set of readers.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"

namespace attnd::cuda {

// A tile's readers make this many arrivals between them, however many warps they are.
constexpr uint32_t kReleases = 2 * kWarps;

// Stands in for a task's owner, as the first reader of a packed tile.
constexpr Owner kRestorer = kBoth + 1;

template <uint32_t kSlots>
struct RingBarriers {
  static_assert(kTileCycle % kSlots == 0);

  // A barrier tells only odd phases from even, and a consumer that starts its task early may be many laps ahead of the
  // other. So each owner has its own, whose every phase it sees.
  Barrier full[kRestorer + 1][kSlots];
  Barrier empty[kSlots];

  ATTND_DEVICE void init(uint32_t writer_warps) {
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      for (Owner owner = 0; owner <= kRestorer; ++owner) full[owner][slot].init(owner == kRestorer ? 1 : writer_warps);
      empty[slot].init(kReleases);
    }
  }
};

template <uint32_t kSlots, uint32_t kTileBytes>
struct TileRing {
  std::byte (&tiles)[kSlots][kTileBytes];
  RingBarriers<kSlots>& barriers;
};

// Follows the phases of a ring's `full` barriers, in a bit each.
template <uint32_t kSlots>
class FullPhases {
 public:
  // The parity of the barrier's next use.
  ATTND_DEVICE uint32_t peek(Owner owner, uint32_t slot) const { return parities_ >> (owner * kSlots + slot) & 1; }

  ATTND_DEVICE uint32_t next(Owner owner, uint32_t slot) {
    const uint32_t parity = peek(owner, slot);
    parities_ ^= 1U << (owner * kSlots + slot);
    return parity;
  }

 private:
  uint32_t parities_ = 0;
};

struct TileToFill {
  std::byte* bytes;
  Barrier& full;
  uint32_t parity;  // of the phase that ends when it is full
};

template <uint32_t kSlots, uint32_t kTileBytes>
class TileWriter {
 public:
  ATTND_DEVICE explicit TileWriter(TileRing<kSlots, kTileBytes> ring) : ring_(ring) {}

  // Waits for the next slot to be empty.
  ATTND_DEVICE TileToFill acquire(Owner owner) {
    const uint32_t slot = turn_ % kSlots;
    ring_.barriers.empty[slot].wait(turn_ < kSlots);
    turn_ = turn_ + 1 == 2 * kSlots ? 0 : turn_ + 1;
    return {ring_.tiles[slot], ring_.barriers.full[owner][slot], phases_.next(owner, slot)};
  }

 private:
  TileRing<kSlots, kTileBytes> ring_;
  uint32_t turn_ = 0;  // counts two laps
  FullPhases<kSlots> phases_;
};

template <uint32_t kSlots, uint32_t kTileBytes>
class TileReader {
 public:
  ATTND_DEVICE explicit TileReader(TileRing<kSlots, kTileBytes> ring) : ring_(ring) {}

  // Goes to that tile of the task, past those of other owners' tasks.
  ATTND_DEVICE void seek(const Task& task, uint32_t tile) { slot_ = uniform(task.tiles_before + tile) % kSlots; }

  // Waits for the next tile to be full.
  ATTND_DEVICE std::byte* acquire(Owner owner) {
    ring_.barriers.full[owner][slot_].wait(phases_.next(owner, slot_));
    return ring_.tiles[slot_];
  }

  // Calls `visit` with the tile after that one, if it is full already.
  template <typename Visit>
  ATTND_DEVICE void peek(Owner owner, Visit visit) const {
    const uint32_t slot = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    if (__all_sync(kAllLanes, ring_.barriers.full[owner][slot].has_ended(phases_.peek(owner, slot))))
      visit(ring_.tiles[slot]);
  }

  // Each warp that read the tile gives its share of kReleases.
  ATTND_DEVICE void release(uint32_t share) {
    ring_.barriers.empty[slot_].arrive_as_warp(share);
    advance();
  }

  // For the restorer, in place of that.
  ATTND_DEVICE void hand_to(Owner owner) {
    ring_.barriers.full[owner][slot_].arrive_as_warp();
    advance();
  }

 private:
  ATTND_DEVICE void advance() { slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1; }

  TileRing<kSlots, kTileBytes> ring_;
  uint32_t slot_ = 0;
  FullPhases<kSlots> phases_;
};

}  // namespace attnd::cuda
