// A lossless form of bf16 vectors that takes 12.25 bits a value to read.
//
// A value's low byte is kept as it is. Its high byte is a sign and seven bits of exponent, which hardly differ within a
// vector, so it becomes a nibble: the sign, and a 3-bit offset from a base. One value that does not fit is patched from
// the header. With more, the vector is wide: its base is 0, and the bits that its nibbles lack are in a tail.
#pragma once

#include <cstdint>

namespace attnd::abi {

// All zeros, with a body of zeros, is a vector of zeros.
struct alignas(4) PackedHeader {
  uint8_t base;
  uint8_t is_wide;
  uint8_t patched;    // the index of a value,
  uint8_t high_byte;  // and what it has
};

// A header covers a span: a whole vector, or half of one of 256. A group is that span of 8 consecutive slots.
//
// Bodies and tails are made of lines, each a 16-byte chunk of every slot. For each unit of 32 values, a body has two
// lines of low bytes and one of nibbles, and a tail one of nibbles. The headers end the body.
struct PackedGroup {
  static constexpr uint32_t kSlots = 8;
  static constexpr uint32_t kUnitValues = 32;
  static constexpr uint32_t kLineBytes = kSlots * 16;

  uint32_t span;

  static constexpr PackedGroup of(uint32_t head_dim) { return {head_dim < 128 ? head_dim : 128}; }

  constexpr uint32_t units() const { return span / kUnitValues; }
  constexpr uint32_t body_bytes() const { return header(kSlots); }
  constexpr uint32_t tail_bytes() const { return units() * kLineBytes; }

  // In the body.
  constexpr uint32_t header(uint32_t slot) const { return 3 * units() * kLineBytes + slot * sizeof(PackedHeader); }
  static constexpr uint32_t low_byte(uint32_t slot, uint32_t value) {
    return (value / kUnitValues * 3 + value / 16 % 2) * kLineBytes + slot * 16 + value % 16;
  }
  // Of the word that has the value's nibble, in the body and in the tail.
  static constexpr uint32_t nibbles(uint32_t slot, uint32_t value) {
    return (value / kUnitValues * 3 + 2) * kLineBytes + slot * 16 + value / 8 % 4 * 4;
  }
  static constexpr uint32_t tail_nibbles(uint32_t slot, uint32_t value) {
    return value / kUnitValues * kLineBytes + slot * 16 + value / 8 % 4 * 4;
  }
};

// The rest work on words of four high bytes. A word of nibbles has eight values' bits: the first four where their high
// bytes have them, and the others rotated into the gaps.
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kBodyBits = 0x87 * kEachByte;
constexpr uint32_t kTailBits = ~kBodyBits;
constexpr uint32_t kSigns = 0x80 * kEachByte;

constexpr uint32_t join_nibbles(uint32_t first, uint32_t second, uint32_t bits) {
  return (first & bits) | (second & bits) >> 4 | (second & bits) << 28;
}

constexpr uint32_t split_nibbles(uint32_t nibbles, bool second, uint32_t bits) {
  return (second ? nibbles << 4 | nibbles >> 28 : nibbles) & bits;
}

// Each exponent less the base, modulo 256.
constexpr uint32_t offsets_from(uint32_t base, uint32_t high) { return ((high | kSigns) - base * kEachByte) ^ kSigns; }

// Its kBodyBits are the four values' nibbles.
constexpr uint32_t codes_of(uint32_t base, uint32_t high) {
  return (high & kSigns) | (offsets_from(base, high) & ~kSigns);
}

// Has the top bit of each byte whose offset is not from 0 to 7.
constexpr uint32_t misfits_of(uint32_t base, uint32_t high) {
  const uint32_t offsets = offsets_from(base, high);
  return (offsets | ((offsets & kTailBits) + kTailBits)) & kSigns;
}

// If at most one value cannot fit, it is the lowest or the highest, and so one of two bases fits the others.
// `count_misfits` takes a base. The header's patch is left to the caller.
constexpr PackedHeader choose_base(uint32_t lowest, uint32_t highest, auto count_misfits) {
  const uint32_t under_highest = highest < 7 ? 0 : highest - 7;
  if (lowest >= under_highest || count_misfits(under_highest) == 1) return {static_cast<uint8_t>(under_highest)};
  if (count_misfits(lowest) == 1) return {static_cast<uint8_t>(lowest)};
  return {.is_wide = 1};
}

}  // namespace attnd::abi
