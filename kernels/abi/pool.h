// Where a token's key and value lie in the pool.
//
// The pool is [layer][page][K/V head][K, V][the page's tokens]. A token's vector is padded with zeros to 64, 128 or
// 256 elements. Slots that no append has reached hold anything, NaN included.
//
// In a packed pool, the page's tokens are the bodies of its PackedGroups, and all heads' tails follow in the same
// order.
#pragma once

#include <cstdint>

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/abi/packed.h"

namespace attnd::abi {

enum Side : uint32_t { kKey = 0, kValue = 1 };

constexpr uint32_t kMaxHeadDim = 256;

constexpr uint32_t padded(uint32_t head_dim) { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }

// The tensor cores' 128-byte swizzle: [8 vectors][128-byte column block][vector], with the index of each 16-byte chunk
// XORed with the vector's. Runs of 8 vectors are contiguous, so plain copies of pages add up to a tile in this form.
constexpr uint32_t swizzled_offset(uint32_t vector, uint32_t byte, uint32_t vector_bytes) {
  return vector / 8 * 8 * vector_bytes + byte / 128 * 1024 + vector % 8 * 128 + (byte % 128 ^ vector % 8 * 16);
}

constexpr const char* kPackingNeeds = "packing needs bf16, heads of 64, 128 or 256, and pages of 8 tokens or more";

struct PoolLayout {
  uint32_t layers;
  uint32_t pages;
  uint32_t kv_heads;
  uint32_t head_dim;
  uint32_t page_shift;  // log2 of the page size
  DType dtype;
  bool packed = false;

  constexpr bool can_pack() const {
    return dtype == DType::kBF16 && head_dim == padded(head_dim) && page_size() >= PackedGroup::kSlots;
  }
  constexpr uint32_t page_size() const { return 1U << page_shift; }
  // Without its tail.
  constexpr uint32_t vector_bytes() const {
    return packed ? spans() * group().body_bytes() / PackedGroup::kSlots : padded(head_dim) * size_of(dtype);
  }
  // One head's keys in one page of one layer. Its values follow.
  constexpr uint32_t side_bytes() const { return vector_bytes() << page_shift; }
  // One page of one layer.
  constexpr uint64_t page_bytes() const { return uint64_t{2} * kv_heads * (side_bytes() + side_tail_bytes()); }
  constexpr uint64_t bytes() const { return page_bytes() * pages * layers; }

  // Smaller pages can land on any row of a tile, and FP8 is widened on its way to the tensor cores: both stay plain.
  constexpr bool swizzled() const { return page_shift >= 3 && dtype != DType::kFP8 && !packed; }

  constexpr uint64_t side_offset(uint32_t layer, uint32_t page, uint32_t head, Side side) const {
    return (uint64_t{layer} * pages + page) * page_bytes() + uint64_t{head * 2 + side} * side_bytes();
  }

  // From `side_offset` to one byte of the token at `position`. Aligned runs of 16 bytes are contiguous.
  constexpr uint32_t slot_offset(uint32_t position, uint32_t byte) const {
    const uint32_t slot = position & (page_size() - 1);
    return swizzled() ? swizzled_offset(slot, byte, vector_bytes()) : slot * vector_bytes() + byte;
  }

  // The rest are for a packed pool.
  constexpr PackedGroup group() const { return PackedGroup::of(padded(head_dim)); }
  constexpr uint32_t spans() const { return padded(head_dim) / group().span; }
  constexpr uint32_t side_tail_bytes() const { return packed ? padded(head_dim) / 2 << page_shift : 0; }

  // From `side_offset` to the group that has that value of the token at `position`, and to its tail.
  constexpr uint32_t body_offset(uint32_t position, uint32_t value) const {
    return group_number(position, value) * group().body_bytes();
  }
  constexpr uint32_t tail_offset(uint32_t head, Side side, uint32_t position, uint32_t value) const {
    const uint32_t before = 2 * head + side;
    return (2 * kv_heads - before) * side_bytes() + before * side_tail_bytes() +
           group_number(position, value) * group().tail_bytes();
  }
  constexpr uint32_t group_number(uint32_t position, uint32_t value) const {
    return (position & (page_size() - 1)) / PackedGroup::kSlots * spans() + value / group().span;
  }
};

}  // namespace attnd::abi
