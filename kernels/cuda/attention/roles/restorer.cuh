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
      : context_(context), task_(task), side_(side), start_(tile_start + uniform(warp()) % 2 * (V::kTileTokens / 2)) {
    const uint32_t position = position_at(lane() % kSteps, /*in_step=*/lane() / kSteps % kStepGroups);
    page_ = position < task.item.end && position + 8 > task.item.begin
                ? task.table_entry<V>(context, position >> context.layout.page_shift)
                : 0;
  }

  ATTND_DEVICE void restore(std::byte* tile) const {
    std::byte* half = tile + start_ % V::kTileTokens * V::kOperandVectorBytes;
    const std::byte* first_body = half + V::landing_offset(0) + own_group() * group().body_bytes();
    const auto body = [&](uint32_t step) { return first_body + step * kStepGroups * group().body_bytes(); };
    const auto header_at = [&](uint32_t step) { return body(step) + group().header(slot()); };

    // A bit for each step. The tokens that are not the item's become zeros: their slots may hold NaN, which a weight of
    // 0 would not cancel.
    uint32_t held = 0;
    uint32_t wide = 0;
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step) {
      held |= (position_at(step, own_group()) + slot() - task_.item.begin < task_.item.end - task_.item.begin) << step;
      wide |= (reinterpret_cast<const abi::PackedHeader*>(header_at(step))->is_wide != 0) << step;
    }
    wide &= held;
    for (uint32_t left = __reduce_or_sync(kAllLanes, wide); left != 0; left &= left - 1) {
      const uint4* tail = tail_at(__ffs(left) - 1);
      if (wide & left & -left) prefetch_line(tail);
    }

#pragma unroll 2
    for (uint32_t step = 0; step < kSteps; ++step) {
      uint32_t header = 0;
      uint4 lines[3] = {};
      if (held >> step & 1) {
        header = *reinterpret_cast<const uint32_t*>(header_at(step));
        const std::byte* unit = body(step) + group().low_byte(slot(), first_value());
#pragma unroll
        for (uint32_t line = 0; line < 3; ++line)
          lines[line] = *reinterpret_cast<const uint4*>(unit + line * kLineBytes);
      }
      __syncwarp();
      write_unit(half + step * kStepBytes, std::bit_cast<abi::PackedHeader>(header), lines);
    }
    for (uint32_t left = __reduce_or_sync(kAllLanes, wide); left != 0;) left = add_tails(half, left, wide);
  }

 private:
  static constexpr abi::PackedGroup group() { return {V::kSpan}; }
  static constexpr uint32_t kUnitValues = abi::PackedGroup::kUnitValues;
  static constexpr uint32_t kLineBytes = abi::PackedGroup::kLineBytes;
  static constexpr uint32_t kHalfBytes = Shared<V>::kTileBytes / 2;
  static constexpr uint32_t kStepBytes = kLanes * kUnitValues * 2;
  static constexpr uint32_t kSteps = kHalfBytes / kStepBytes;
  static constexpr uint32_t kStepGroups = 4 * kUnitValues / V::kSpan;
  static constexpr uint32_t kSpans = V::kDim / V::kSpan;

  static ATTND_DEVICE uint32_t slot() { return lane() % 8; }
  static ATTND_DEVICE uint32_t own_group() { return lane() / 8 / group().units(); }  // of a step's
  static ATTND_DEVICE uint32_t first_value() { return lane() / 8 % group().units() * kUnitValues; }

  // Of a group's first slot.
  ATTND_DEVICE uint32_t position_at(uint32_t step, uint32_t in_step) const {
    return start_ + (step * kStepGroups + in_step) / kSpans * 8;
  }

  // Where a byte of this lane's restored unit goes among a step's, which are two column blocks of the swizzle.
  static ATTND_DEVICE uint32_t offset_of(uint32_t byte) {
    return abi::swizzled_offset(slot(), lane() / 8 * 2 * kUnitValues, 0) ^ byte;
  }

  static ATTND_DEVICE void write_unit(std::byte* to, abi::PackedHeader header, const uint4 (&lines)[3]) {
    const uint32_t low[] = {lines[0].x, lines[0].y, lines[0].z, lines[0].w,
                            lines[1].x, lines[1].y, lines[1].z, lines[1].w};
    const uint32_t nibbles[] = {lines[2].x, lines[2].y, lines[2].z, lines[2].w};
    const uint32_t bases = header.base * abi::kEachByte;
#pragma unroll
    for (uint32_t chunk = 0; chunk < 4; ++chunk) {
      const uint2 a = interleave(low[2 * chunk], abi::split_nibbles(nibbles[chunk], false, abi::kBodyBits) + bases);
      const uint2 b = interleave(low[2 * chunk + 1], abi::split_nibbles(nibbles[chunk], true, abi::kBodyBits) + bases);
      *reinterpret_cast<uint4*>(to + offset_of(chunk * kChunkBytes)) = {a.x, a.y, b.x, b.y};
    }
    if (const uint32_t value = header.patched - first_value(); value < kUnitValues)
      to[offset_of(2 * value + 1)] = std::byte{header.high_byte};
  }

  ATTND_DEVICE const uint4* tail_at(uint32_t step) const {
    const uint32_t page = within_cache<V>(context_, from_lane(page_, step + own_group() * kSteps));
    const uint32_t head = task_.item.head;
    const uint32_t offset =
        pool_of<V>(context_).tail_offset(head, side_, position_at(step, own_group()), step % kSpans * V::kSpan);
    return reinterpret_cast<const uint4*>(side_of<V>(context_, task_, page, head, side_) + offset +
                                          group().tail_nibbles(slot(), first_value()));
  }

  // For the first few of `steps`, whose tails are in flight together. Returns the others.
  ATTND_DEVICE uint32_t add_tails(std::byte* half, uint32_t steps, uint32_t wide) const {
    constexpr uint32_t kBatch = V::kWidenerRegisters > 40 ? 4 : 2;
    uint4 lines[kBatch] = {};
#pragma unroll
    for (uint32_t i = 0, left = steps; i < kBatch && left != 0; ++i, left &= left - 1) {
      const uint4* tail = tail_at(__ffs(left) - 1);
      if (wide & left & -left) lines[i] = __ldcg(tail);
    }
#pragma unroll
    for (uint32_t i = 0; i < kBatch && steps != 0; ++i, steps &= steps - 1) {
      if ((wide & steps & -steps) == 0) continue;
      const uint32_t nibbles[] = {lines[i].x, lines[i].y, lines[i].z, lines[i].w};
#pragma unroll
      for (uint32_t chunk = 0; chunk < 4; ++chunk) {
        const uint2 a = interleave(0, abi::split_nibbles(nibbles[chunk], false, abi::kTailBits));
        const uint2 b = interleave(0, abi::split_nibbles(nibbles[chunk], true, abi::kTailBits));
        uint4& bits =
            *reinterpret_cast<uint4*>(half + (__ffs(steps) - 1) * kStepBytes + offset_of(chunk * kChunkBytes));
        bits = {bits.x | a.x, bits.y | a.y, bits.z | b.x, bits.w | b.y};
      }
    }
    __syncwarp();
    return steps;
  }

  const Context& context_;
  const Task& task_;
  abi::Side side_;
  uint32_t start_;
  uint32_t page_;  // lane i has that of a group of step i % kSteps
};

template <typename V>
ATTND_DEVICE void run_restorer(const Context& context, Shared<V>& shared) {
  const auto side = static_cast<abi::Side>(uniform(warp() / kWidenerWarpsASide));
  TileReader tiles(side == abi::kKey ? shared.keys() : shared.values());
  shared.queue.read([&](Task& task) {
    if (!task.loads_tiles<V>()) return;
    for (uint32_t start = uniform(task.item.begin) / V::kTileTokens * V::kTileTokens; start < uniform(task.item.end);
         start += V::kTileTokens) {
      const HalfTile<V> half(context, task, side, start);
      half.restore(tiles.acquire(kRestorer));
      show_shared_to_async_proxy();
      tiles.hand_to(uniform(task.owner));
    }
  });
}

}  // namespace attnd::cuda
