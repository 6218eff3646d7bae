// Where a token's key and value lie in the pool.
//
// A page of one layer is [K/V head][K, V][the page's tokens], and a latent layer's has no V. A token's vector is padded
// with zeros to a width that the kernel has. Slots that no append has reached hold anything, NaN included.
//
// In a packed pool, the page's tokens are the bodies of its PackedGroups, and all heads' tails follow in the same
// order.
#pragma once

#include <cstdint>

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/abi/packed.h"
#include "attnd/kernels/abi/plan.h"

namespace attnd::abi {

enum Side : uint32_t { kKey = 0, kValue = 1 };

constexpr uint32_t kMaxHeadDim = 512;
constexpr uint32_t kLatentDim = 576;      // the most in a latent key, whose first dimensions are also its value
constexpr uint32_t kMostPlainDim = 256;   // up to here, a cache may be FP8 or packed, and one warpgroup holds a value
constexpr uint32_t kUnequalKeyDim = 192;  // with values of 128

constexpr uint32_t padded(uint32_t head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : kMaxHeadDim;
}

// The tensor cores' 128-byte swizzle: [8 vectors][128-byte column block][vector], with the index of each 16-byte chunk
// XORed with the vector's. Runs of 8 vectors are contiguous, so plain copies of pages add up to a tile in this form.
constexpr uint32_t swizzled_offset(uint32_t vector, uint32_t byte, uint32_t vector_bytes) {
  return vector / 8 * 8 * vector_bytes + byte / 128 * 1024 + vector % 8 * 128 + (byte % 128 ^ vector % 8 * 16);
}

constexpr const char* kPackingNeeds =
    "packing needs bf16, keys and values that both have 64, 128 or 256 dimensions, and pages of 8 tokens or more";

// Of one group of like layers.
struct PoolLayout {
  uint32_t layers;
  uint32_t pages;
  uint32_t kv_heads;
  uint32_t head_dim;
  uint32_t page_shift;  // log2 of the page size
  DType dtype;
  bool packed = false;
  uint32_t v_dim = head_dim;
  bool latent = false;
  uint32_t page_stride = 0;
  uint64_t layer_stride = 0;

  // As the only group of its pool, which is then [layer][page].
  constexpr PoolLayout alone() const { return with_strides(page_bytes(), pages * page_bytes()); }
  // As one of several. A page's layers then lie together, and its id is where it starts, in units of so many bytes.
  constexpr PoolLayout among_others(uint32_t unit) const { return with_strides(unit, page_bytes()); }
  constexpr PoolLayout with_strides(uint32_t of_pages, uint64_t of_layers) const {
    return {layers, pages, kv_heads, head_dim, page_shift, dtype, packed, v_dim, latent, of_pages, of_layers};
  }

  // With no strides.
  constexpr PoolLayout in_format(DType of_values, bool is_packed) const {
    return {layers, pages, kv_heads, head_dim, page_shift, of_values, is_packed, v_dim, latent};
  }

  constexpr uint32_t page_size() const { return 1U << page_shift; }
  constexpr uint32_t sides() const { return latent ? 1 : 2; }
  constexpr uint32_t dim(Side side) const { return side == kKey ? head_dim : v_dim; }
  // With its padding. The keys' tells which kernel serves the layer.
  constexpr uint32_t width(Side side) const {
    if (latent) return side == kKey ? kLatentDim : kMaxHeadDim;
    const bool is_unequal = head_dim > 128 && head_dim <= kUnequalKeyDim && v_dim <= 128 && dtype != DType::kFP8;
    return !is_unequal ? padded(head_dim) : side == kKey ? kUnequalKeyDim : 128;
  }
  constexpr bool is_unpadded() const { return head_dim == width(kKey) && v_dim == width(kValue); }
  // The most in an item. Where a value is too wide for one warpgroup, the two split its columns, and not the queries.
  constexpr uint32_t item_queries() const { return width(kValue) > kMostPlainDim ? kNarrowQueries : kWideQueries; }
  // The first dimension that the rotary embedding turns, which leaves a latent key's value alone.
  constexpr uint32_t first_rotated() const { return latent ? v_dim : 0; }

  constexpr bool can_pack() const {
    return dtype == DType::kBF16 && is_unpadded() && v_dim == head_dim && head_dim <= kMostPlainDim &&
           page_size() >= PackedGroup::kSlots;
  }

  // Without its tail. A latent layer's values are found in its keys, here and below.
  constexpr uint32_t vector_bytes(Side side = kKey) const {
    return packed ? spans() * group().body_bytes() / PackedGroup::kSlots : width(latent ? kKey : side) * size_of(dtype);
  }
  // One head's keys in one page of one layer, and those with its values, which follow them.
  constexpr uint32_t side_bytes() const { return vector_bytes() << page_shift; }
  constexpr uint32_t head_bytes() const { return side_bytes() + (latent ? 0 : vector_bytes(kValue) << page_shift); }
  // One page of one layer.
  constexpr uint64_t page_bytes() const { return uint64_t{kv_heads} * (head_bytes() + 2 * side_tail_bytes()); }

  // Smaller pages can land on any row of a tile, and FP8 is widened on its way to the tensor cores: both stay plain.
  constexpr bool swizzled() const { return page_shift >= 3 && dtype != DType::kFP8 && !packed; }

  constexpr uint64_t page_offset(uint32_t layer, uint32_t page) const {
    return layer * layer_stride + uint64_t{page} * page_stride;
  }
  constexpr uint64_t side_offset(uint32_t layer, uint32_t page, uint32_t head, Side side) const {
    return page_offset(layer, page) + (head * head_bytes() + (latent ? 0 : side * side_bytes()));
  }

  // From `side_offset` to one byte of the token at `position`. Aligned runs of 16 bytes are contiguous.
  constexpr uint32_t slot_offset(uint32_t position, uint32_t byte, Side side = kKey) const {
    const uint32_t slot = position & (page_size() - 1);
    return swizzled() ? swizzled_offset(slot, byte, vector_bytes(side)) : slot * vector_bytes(side) + byte;
  }

  // All that a token has in a page, as 32-bit words, and the way from `page_offset` to one of them.
  constexpr uint32_t slot_words() const { return (page_bytes() >> page_shift) / 4; }
  constexpr uint32_t word_offset(uint32_t position, uint32_t word) const {
    const uint32_t key_bytes = vector_bytes() + (side_tail_bytes() >> page_shift);
    const uint32_t entry_bytes = (head_bytes() + 2 * side_tail_bytes()) >> page_shift;
    const uint32_t head = 4 * word / entry_bytes;
    const Side side = 4 * word % entry_bytes < key_bytes ? kKey : kValue;
    const uint32_t byte = 4 * word % entry_bytes - side * key_bytes;
    const auto first = static_cast<uint32_t>(side_offset(0, 0, head, side));
    return first + (packed ? packed_offset(head, side, position, byte) : slot_offset(position, byte, side));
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
  // A slot's bytes of a span are taken to be its chunks of the body, those of the tail, and its header.
  constexpr uint32_t packed_offset(uint32_t head, Side side, uint32_t position, uint32_t byte) const {
    const uint32_t span_bytes = (group().body_bytes() + group().tail_bytes()) / PackedGroup::kSlots;
    const uint32_t value = byte / span_bytes * group().span;
    const uint32_t line = byte % span_bytes / 16;
    const uint32_t slot = position % PackedGroup::kSlots;
    if (line == 4 * group().units()) return body_offset(position, value) + group().header(slot);
    const uint32_t in_line = slot * 16 + byte % span_bytes % 16;
    if (line < 3 * group().units()) return body_offset(position, value) + line * PackedGroup::kLineBytes + in_line;
    return tail_offset(head, side, position, value) + (line - 3 * group().units()) * PackedGroup::kLineBytes + in_line;
  }
  constexpr uint32_t group_number(uint32_t position, uint32_t value) const {
    return (position & (page_size() - 1)) / PackedGroup::kSlots * spans() + value / group().span;
  }
};

}  // namespace attnd::abi
