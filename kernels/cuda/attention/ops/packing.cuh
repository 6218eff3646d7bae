// One span of a vector, spread over a warp as a Vector is, to and from its place in a packed pool.
#pragma once

#include <bit>

#include "attnd/kernels/abi/packed.h"
#include "attnd/kernels/cuda/attention/ops/formats.cuh"

namespace attnd::cuda {

struct PackedSpan {
  std::byte* body;  // of its group
  std::byte* tail;
  uint32_t slot;  // in that
};

ATTND_DEVICE uint32_t& word_at(std::byte* address) { return *reinterpret_cast<uint32_t*>(address); }

// Four values from their low and high bytes.
ATTND_DEVICE uint2 interleave(uint32_t low, uint32_t high) {
  return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

// Returns whether it is wide. Lanes past a short span repeat its values.
template <uint32_t kSpan>
ATTND_DEVICE bool pack_span(Quad own, PackedSpan to) {
  constexpr abi::PackedGroup kGroup = {kSpan};
  constexpr uint32_t kRepeats = 4 * kLanes / kSpan;
  const Quad quad =
      kRepeats == 1 ? own : Quad{from_lane(own.x, lane() % (kSpan / 4)), from_lane(own.y, lane() % (kSpan / 4))};
  const uint32_t high = __byte_perm(quad.x, quad.y, 0x7531);
  const uint32_t even = high & 0x007F007F;
  const uint32_t odd = high >> 8 & 0x007F007F;
  const uint32_t least = __vminu2(even, odd);
  const uint32_t most = __vmaxu2(even, odd);
  abi::PackedHeader header = abi::choose_base(
      __reduce_min_sync(kAllLanes, min(least & 0xFFFF, least >> 16)),
      __reduce_max_sync(kAllLanes, max(most & 0xFFFF, most >> 16)),
      [&](uint32_t base) { return __reduce_add_sync(kAllLanes, __popc(abi::misfits_of(base, high))) / kRepeats; });

  const uint32_t value = 4 * lane();
  const uint32_t misfits = abi::misfits_of(header.base, high);
  header.patched = __reduce_min_sync(kAllLanes, misfits != 0 ? value + (__ffs(misfits) - 1) / 8 : kSpan) % kSpan;
  header.high_byte = from_lane(high, header.patched / 4) >> header.patched % 4 * 8;

  const uint32_t next = __shfl_down_sync(kAllLanes, high, 1);
  if (value == 0) word_at(to.body + kGroup.header(to.slot)) = std::bit_cast<uint32_t>(header);
  if (value < kSpan) word_at(to.body + kGroup.low_byte(to.slot, value)) = __byte_perm(quad.x, quad.y, 0x6420);
  if (value < kSpan && value % 8 == 0) {
    word_at(to.body + kGroup.nibbles(to.slot, value)) =
        abi::join_nibbles(abi::codes_of(header.base, high), abi::codes_of(header.base, next), abi::kBodyBits);
    if (header.is_wide)
      word_at(to.tail + kGroup.tail_nibbles(to.slot, value)) = abi::join_nibbles(high, next, abi::kTailBits);
  }
  return header.is_wide;
}

template <uint32_t kSpan>
ATTND_DEVICE Quad restore_span(PackedSpan from) {
  constexpr abi::PackedGroup kGroup = {kSpan};
  const uint32_t value = 4 * lane() % kSpan;
  const bool is_second = value % 8 != 0;
  const auto header = std::bit_cast<abi::PackedHeader>(__ldcg(&word_at(from.body + kGroup.header(from.slot))));
  const uint32_t low = __ldcg(&word_at(from.body + kGroup.low_byte(from.slot, value)));
  const uint32_t nibbles = __ldcg(&word_at(from.body + kGroup.nibbles(from.slot, value)));
  const uint32_t more = __ldcg(&word_at(from.tail + kGroup.tail_nibbles(from.slot, value)));  // not after the header
  uint32_t high = abi::split_nibbles(nibbles, is_second, abi::kBodyBits) + header.base * abi::kEachByte;
  if (header.is_wide) high |= abi::split_nibbles(more, is_second, abi::kTailBits);
  if (const uint32_t byte = header.patched % kSpan - value; byte < 4)
    high = __byte_perm(high, header.high_byte, 0x3210 + ((4 - byte) << 4 * byte));
  const uint2 bits = interleave(low, high);
  return {bits.x, bits.y};
}

}  // namespace attnd::cuda
