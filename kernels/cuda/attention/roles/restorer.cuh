// The restorer: a warpgroup that turns packed tiles into swizzled bf16 ones, in place. Two warps take the keys and two
// the values, each half of every tile.
//
// A half's packed groups land at its end, so that restoring them in order overwrites only what has been read.
#pragma once

#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/attention/block/tile_source.cuh"
#include "attnd/kernels/cuda/attention/ops/packing.cuh"

namespace attnd::cuda {

// In a step, each lane has a unit of 32 values: eight lanes that unit of a group's slots.
template <typename V>
class HalfTile {
 public:
  ATTND_DEVICE HalfTile(const Context& context, const Task& task, abi::Side side, uint32_t tile_start)
      : context_(context), task_(task), side_(side), start_(tile_start + warp() % 2 * (V::kTileTokens / 2)) {
    const uint32_t position = own_position();
    page_ = position < task.item.end && position + 8 > task.item.begin
                ? task.table_entry<V>(context, position >> context.layout.page_shift)
                : 0;
  }

  // Starts to bring the tails of a landed tile's wide vectors to L2.
  ATTND_DEVICE void prefetch_tails(std::byte* tile) const {
    prefetch(own_tail(), wide_steps(half_in(tile), held_steps()));
  }

  // If it has wide vectors, it calls `meanwhile` as it waits for their tails.
  template <typename Meanwhile>
  ATTND_DEVICE void restore(std::byte* tile, Meanwhile meanwhile) const {
    std::byte* half = half_in(tile);
    const uint32_t held = held_steps();
    const uint32_t wide = wide_steps(half, held);
    if (__any_sync(kAllLanes, wide != 0)) return restore_with_tails(half, held, wide, meanwhile);
#pragma unroll 2
    for (uint32_t step = 0; step < kSteps; ++step) restore_step(half, step, held);
  }

 private:
  struct Unit {
    uint32_t header;
    uint4 lines[3];
  };

  static constexpr abi::PackedGroup group() { return {V::kSpan}; }
  static constexpr uint32_t kUnitValues = abi::PackedGroup::kUnitValues;
  static constexpr uint32_t kLineBytes = abi::PackedGroup::kLineBytes;
  static constexpr uint32_t kHalfBytes = Shared<V>::kTileBytes / 2;
  static constexpr uint32_t kStepBytes = kLanes * kUnitValues * 2;
  static constexpr uint32_t kSteps = kHalfBytes / kStepBytes;
  static constexpr uint32_t kStepGroups = 4 * kUnitValues / V::kSpan;
  static constexpr uint32_t kSpans = V::kKeyDim / V::kSpan;

  static ATTND_DEVICE uint32_t slot() { return lane() % 8; }
  static ATTND_DEVICE uint32_t own_group() { return lane() / 8 / group().units(); }  // of a step's
  static ATTND_DEVICE uint32_t first_value() { return lane() / 8 % group().units() * kUnitValues; }

  // Of a group's first slot.
  ATTND_DEVICE uint32_t position_at(uint32_t step, uint32_t in_step) const {
    return start_ + (step * kStepGroups + in_step) / kSpans * 8;
  }

  // Of the group whose page this lane looks up.
  ATTND_DEVICE uint32_t own_position() const { return position_at(lane() % kSteps, lane() / kSteps % kStepGroups); }

  // Where a byte of this lane's restored unit goes among a step's, which are two column blocks of the swizzle.
  static ATTND_DEVICE uint32_t offset_of(uint32_t byte) {
    return abi::swizzled_offset(slot(), lane() / 8 * 2 * kUnitValues, 0) ^ byte;
  }

  ATTND_DEVICE std::byte* half_in(std::byte* tile) const {
    return in_shared(tile, start_ % V::kTileTokens * V::kOperandVectorBytes);
  }

  static ATTND_DEVICE const std::byte* body_at(const std::byte* half, uint32_t step) {
    return half + V::landing_offset(0) + (step * kStepGroups + own_group()) * group().body_bytes();
  }

  // These two have a bit for each of this lane's steps. The tokens that are not the item's become zeros: their slots
  // may hold NaN, which a weight of 0 would not cancel.
  ATTND_DEVICE uint32_t held_steps() const {
    const uint32_t begin = task_.item.begin;
    const uint32_t count = task_.item.end - begin;
    if (start_ >= begin && start_ + V::kTileTokens / 2 - begin <= count) return (1U << kSteps) - 1;
    uint32_t held = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < kSteps; ++step)
      held |= (position_at(step, own_group()) + slot() - begin < count) << step;
    return held;
  }

  static ATTND_DEVICE uint32_t wide_steps(const std::byte* half, uint32_t held) {
    uint32_t wide = 0;
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step)
      wide |= (reinterpret_cast<const abi::PackedHeader*>(body_at(half, step) + group().header(slot()))->is_wide != 0)
              << step;
    return wide & held;
  }

  static ATTND_DEVICE Unit read_unit(const std::byte* half, uint32_t step, uint32_t held) {
    Unit unit = {};
    if ((held >> step & 1) == 0) return unit;
    const std::byte* body = body_at(half, step);
    unit.header = *reinterpret_cast<const uint32_t*>(body + group().header(slot()));
#pragma unroll
    for (uint32_t line = 0; line < 3; ++line)
      unit.lines[line] =
          *reinterpret_cast<const uint4*>(body + group().low_byte(slot(), first_value()) + line * kLineBytes);
    return unit;
  }

  // Every lane must have read its unit of that step.
  static ATTND_DEVICE void write_unit(std::byte* half, uint32_t step, const Unit& unit, uint4 tail) {
    const auto& [first, second, third] = unit.lines;
    const uint32_t low[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    const uint32_t nibbles[] = {third.x, third.y, third.z, third.w};
    const uint32_t more[] = {tail.x, tail.y, tail.z, tail.w};
    const auto header = std::bit_cast<abi::PackedHeader>(unit.header);
    const auto four_values = [&](uint32_t word) {
      const uint32_t high =
          abi::split_nibbles(nibbles[word / 2], word % 2, abi::kBodyBits) + header.base * abi::kEachByte;
      return interleave(low[word], high | abi::split_nibbles(more[word / 2], word % 2, abi::kTailBits));
    };
    std::byte* to = half + step * kStepBytes;
#pragma unroll
    for (uint32_t chunk = 0; chunk < 4; ++chunk) {
      const uint2 a = four_values(2 * chunk);
      const uint2 b = four_values(2 * chunk + 1);
      *reinterpret_cast<uint4*>(to + offset_of(chunk * kChunkBytes)) = {a.x, a.y, b.x, b.y};
    }
    if (const uint32_t value = header.patched - first_value(); value < kUnitValues)
      to[offset_of(2 * value + 1)] = std::byte{header.high_byte};
  }

  static ATTND_DEVICE void restore_step(std::byte* half, uint32_t step, uint32_t held, uint4 tail = {}) {
    const Unit unit = read_unit(half, step, held);
    __syncwarp();
    write_unit(half, step, unit, tail);
  }

  // It has no branch, at which the compiler would wait for the loads in flight.
  template <typename Meanwhile>
  ATTND_DEVICE void restore_with_tails(std::byte* half, uint32_t held, uint32_t wide, Meanwhile meanwhile) const {
    constexpr uint32_t kAhead = V::kKeyDim == 256 ? 1 : V::kOnViews ? 4 : 2;  // tails in flight, as far as registers go
    const std::byte* own = own_tail();
    const auto load_tail = [&](uint32_t step) { return load_or_zeros(*tail_at(own, step), wide >> step & 1); };
    prefetch(own, wide);
    meanwhile();
    uint4 tails[kAhead];
#pragma unroll
    for (uint32_t step = 0; step < kAhead; ++step) tails[step] = load_tail(step);
#pragma unroll 1
    for (uint32_t first = 0; first < kSteps; first += kAhead) {
#pragma unroll
      for (uint32_t i = 0; i < kAhead; ++i) {
        restore_step(half, first + i, held, tails[i]);
        tails[i] = load_tail(first + i + kAhead);
      }
    }
  }

  // Of the group whose page this lane has.
  ATTND_DEVICE const std::byte* own_tail() const {
    const uint32_t head = task_.item.head;
    return side_of<V>(context_, task_, within_cache<V>(context_, page_), head, side_) +
           pool_of<V>(context_).tail_offset(head, side_, own_position(), lane() % kSpans * V::kSpan);
  }

  static ATTND_DEVICE const uint4* tail_at(const std::byte* own_tail, uint32_t step) {
    return reinterpret_cast<const uint4*>(from_lane(own_tail, step + own_group() * kSteps) +
                                          group().tail_nibbles(slot(), first_value()));
  }

  static ATTND_DEVICE void prefetch(const std::byte* own_tail, uint32_t wide) {
    for (uint32_t left = __reduce_or_sync(kAllLanes, wide); left != 0; left &= left - 1) {
      const uint4* tail = tail_at(own_tail, __ffs(left) - 1);
      if (wide & left & -left) prefetch_line(tail);
    }
  }

  const Context& context_;
  const Task& task_;
  abi::Side side_;
  uint32_t start_;
  uint32_t page_;  // lane i has that of a group of step i % kSteps
};

template <typename V>
ATTND_DEVICE void run_restorer(const Context& context, Shared<V>& shared) {
  const auto side = static_cast<abi::Side>(warp() / kWidenerWarpsASide);
  TileReader tiles(side == abi::kKey ? shared.keys() : shared.values());
  shared.queue.read([&](Task& task) {
    if (!task.loads_tiles<V>()) return;
    for (uint32_t start = uniform(task.item.begin) / V::kTileTokens * V::kTileTokens; start < uniform(task.item.end);
         start += V::kTileTokens) {
      const HalfTile<V> half(context, task, side, start);
      // A restorer that waits for tails falls behind, and so finds the next tile there. Its tails then come in time.
      half.restore(tiles.acquire(kRestorer), [&] {
        if (start + V::kTileTokens >= uniform(task.item.end)) return;
        tiles.peek(kRestorer, [&](std::byte* next) {
          HalfTile<V>(context, task, side, start + V::kTileTokens).prefetch_tails(next);
        });
      });
      show_shared_to_async_proxy();
      tiles.hand_to(uniform(task.owner));
    }
  });
}

}  // namespace attnd::cuda
