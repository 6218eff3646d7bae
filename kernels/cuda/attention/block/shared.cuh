// A block's shared memory.
#pragma once

#include <type_traits>

#include "attnd/kernels/cuda/attention/block/handoff.cuh"
#include "attnd/kernels/cuda/attention/block/prefetched_tiles.cuh"
#include "attnd/kernels/cuda/attention/block/tile_ring.cuh"
#include "attnd/kernels/cuda/attention/block/variant.cuh"

namespace attnd::cuda {

constexpr uint32_t kWidenerWarpsASide = kWarps / 2;

template <typename V>
struct Shared {
  static constexpr uint32_t kTileBytes = V::kTileTokens * V::kOperandVectorBytes;
  static constexpr uint32_t kValueTileBytes = V::kLatent ? 16 : V::kTileTokens * V::operand_bytes(abi::kValue);
  static constexpr uint32_t kFP8Slots = V::kWidens ? V::kFP8Slots : 1;
  static constexpr uint32_t kFP8TileBytes = V::kWidens ? V::kTileTokens * V::kCacheVectorBytes : 16;

  // The tensor cores' operands, which the swizzle needs aligned to 1,024 bytes.
  std::byte query_tiles[V::kSplitsColumns ? 1 : kConsumers][abi::kNarrowQueries * V::kOperandVectorBytes];
  std::byte key_tiles[V::kKeySlots][kTileBytes];
  std::byte value_tiles[V::kValueSlots][kValueTileBytes];
  // By side: what is yet to be widened.
  std::byte fp8_tiles[2][kFP8Slots][kFP8TileBytes];

  std::conditional_t<V::kSplitsColumns, Handoff<V>, uint4> handoff;
  TaskQueue queue;
  PrefetchedTiles<V> prefetched;
  uint32_t pages[V::kTileTokens];  // the loader's: those of the tile in hand
  RingBarriers<V::kKeySlots> key_barriers;
  RingBarriers<V::kValueSlots> value_barriers;
  RingBarriers<kFP8Slots> fp8_barriers[2];

  ATTND_DEVICE void init() {
    queue.init(1 + kConsumers * kWarps + (V::kConverts ? kWarps : 0));
    key_barriers.init(V::kConverts ? kWidenerWarpsASide : V::kLatent ? 2 : 1);  // the loader arrives for each side
    value_barriers.init(V::kConverts ? kWidenerWarpsASide : 1);
    for (auto& barriers : fp8_barriers) barriers.init(1);
    prefetched.landed.init(1);
  }

  // Where the loader puts that tile of the cycle.
  ATTND_DEVICE std::byte* loaded_tile(abi::Side side, uint32_t tile) {
    if (V::kWidens) return fp8_tiles[side][tile % kFP8Slots];
    return side == abi::kKey ? key_tiles[tile % V::kKeySlots] : value_tiles[tile % V::kValueSlots];
  }

  ATTND_DEVICE TileRing<V::kKeySlots, kTileBytes> keys() { return {key_tiles, key_barriers}; }
  ATTND_DEVICE auto values() {
    if constexpr (V::kLatent) {
      return keys();
    } else {
      return TileRing<V::kValueSlots, kValueTileBytes>{value_tiles, value_barriers};
    }
  }
  ATTND_DEVICE TileRing<kFP8Slots, kFP8TileBytes> fp8(uint32_t side) { return {fp8_tiles[side], fp8_barriers[side]}; }
};

}  // namespace attnd::cuda
