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

// Follows the phases of a ring's barriers, in a bit each. A `row` is an owner's `full` ones, or kEmptyRow.
template <uint32_t kSlots>
class Phases {
 public:
  static constexpr uint32_t kEmptyRow = kRestorer + 1;
  static_assert((kEmptyRow + 1) * kSlots <= 32);

  // The parity of the barrier's next use.
  ATTND_DEVICE uint32_t peek(uint32_t row, uint32_t slot) const { return parities_ >> (row * kSlots + slot) & 1; }

  ATTND_DEVICE uint32_t next(uint32_t row, uint32_t slot) {
    const uint32_t parity = peek(row, slot);
    parities_ ^= 1U << (row * kSlots + slot);
    return parity;
  }

 private:
  uint32_t parities_ = 0;
};

// The order in which a task's tiles take the slots.
template <uint32_t kSlots>
struct SlotOrder {
  uint32_t slot = 0;
  uint32_t lent = kSlots;  // to the task's consumers, which leaves it out

  ATTND_DEVICE void seek(const Task& task) { *this = {uniform(task.tiles_before) % kSlots}; }

  ATTND_DEVICE uint32_t following() const {
    const auto after = [](uint32_t slot) { return slot + 1 == kSlots ? 0 : slot + 1; };
    return after(slot) == lent ? after(lent) : after(slot);
  }

  ATTND_DEVICE void advance() { slot = following(); }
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

  ATTND_DEVICE void seek(const Task& task) { order_.seek(task); }

  // Waits for the next slot to be empty.
  ATTND_DEVICE TileToFill acquire(Owner owner) {
    const uint32_t slot = order_.slot;
    ring_.barriers.empty[slot].wait(phases_.next(Phases<kSlots>::kEmptyRow, slot) ^ 1);
    order_.advance();
    return {ring_.tiles[slot], ring_.barriers.full[owner][slot], phases_.next(owner, slot)};
  }

  // Gives the next slot to both consumers, for the rest of the task.
  ATTND_DEVICE void lend() {
    order_.lent = order_.slot;
    acquire(kBoth).full.arrive_as_warp();
  }

 private:
  TileRing<kSlots, kTileBytes> ring_;
  SlotOrder<kSlots> order_;
  Phases<kSlots> phases_;
};

template <uint32_t kSlots, uint32_t kTileBytes>
class TileReader {
 public:
  ATTND_DEVICE explicit TileReader(TileRing<kSlots, kTileBytes> ring) : ring_(ring) {}

  // Goes to the task's first tile, past those of other owners' tasks.
  ATTND_DEVICE void seek(const Task& task) { order_.seek(task); }

  // Waits for the next tile to be full.
  ATTND_DEVICE std::byte* acquire(Owner owner) {
    ring_.barriers.full[owner][order_.slot].wait(phases_.next(owner, order_.slot));
    return ring_.tiles[order_.slot];
  }

  // Calls `visit` with the tile after that one, if it is full already.
  template <typename Visit>
  ATTND_DEVICE void peek(Owner owner, Visit visit) const {
    const uint32_t slot = order_.following();
    if (__all_sync(kAllLanes, ring_.barriers.full[owner][slot].has_ended(phases_.peek(owner, slot))))
      visit(ring_.tiles[slot]);
  }

  // Each warp that read the tile gives its share of kReleases.
  ATTND_DEVICE void release(uint32_t share) {
    ring_.barriers.empty[order_.slot].arrive_as_warp(share);
    order_.advance();
  }

  // In place of that, for a tile that this warp will release through another reader.
  ATTND_DEVICE void pass() { order_.advance(); }

  // For the restorer, likewise.
  ATTND_DEVICE void hand_to(Owner owner) {
    ring_.barriers.full[owner][order_.slot].arrive_as_warp();
    order_.advance();
  }

  // Waits for the slot that the writer lends.
  ATTND_DEVICE std::byte* borrow() {
    std::byte* bytes = acquire(kBoth);
    order_.lent = order_.slot;
    order_.advance();
    return bytes;
  }

  ATTND_DEVICE void give_back() { ring_.barriers.empty[order_.lent].arrive_as_warp(); }

 private:
  TileRing<kSlots, kTileBytes> ring_;
  SlotOrder<kSlots> order_;
  Phases<kSlots> phases_;
};

}  // namespace attnd::cuda
