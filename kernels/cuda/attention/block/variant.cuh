// The sizes of one instantiation of the kernel.
#pragma once

#include <numeric>

#include "attnd/kernels/abi/plan.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

constexpr uint32_t kConsumers = 2;  // warpgroups

template <DType kCacheType, bool kWithPacking, uint32_t kKeyWidth, bool kWithTimeline, bool kWithViews = false>
struct Variant {
  static constexpr DType kCache = kCacheType;
  // With their padding. The keys' tells the rest.
  static constexpr uint32_t kKeyDim = kKeyWidth;
  static constexpr bool kLatent = kKeyDim == abi::kLatentDim;
  static constexpr uint32_t kValueDim = kLatent ? abi::kMaxHeadDim : kKeyDim == abi::kUnequalKeyDim ? 128 : kKeyDim;
  static constexpr uint32_t kSides = kLatent ? 1 : 2;  // that the pool stores
  static constexpr bool kKeepsTimeline = kWithTimeline;
  // The pool, the tables and the tensors are a caller's, and the context is a ViewContext. Such a step has no rotation,
  // no read-back and no staged inputs.
  static constexpr bool kOnViews = kWithViews;

  // FP8 tiles are widened to f16 before the tensor cores see them, by a warpgroup of their own.
  static constexpr bool kWidens = kCache == DType::kFP8;
  // And packed ones are restored to bf16.
  static constexpr bool kPacked = kWithPacking;
  static constexpr bool kConverts = kWidens || kPacked;
  static constexpr uint32_t kSpan = abi::PackedGroup::of(kKeyDim).span;
  static constexpr DType kOperand = kWidens ? DType::kF16 : kCache;
  static_assert(!kConverts || (kKeyDim == kValueDim && kKeyDim <= abi::kMostPlainDim));

  // A consumer's registers hold the sums of so many columns. Past that the two split them, and take the same queries.
  static constexpr bool kSplitsColumns = kValueDim > abi::kMostPlainDim;
  static constexpr uint32_t kColumns = kSplitsColumns ? kValueDim / kConsumers : kValueDim;

  // Of a key, as it lies in the pool and as the tensor cores read it.
  static constexpr uint32_t kCacheVectorBytes =
      abi::PoolLayout{.head_dim = kKeyDim, .dtype = kCache, .packed = kPacked, .v_dim = kValueDim, .latent = kLatent}
          .vector_bytes();
  static constexpr uint32_t kOperandVectorBytes = kKeyDim * size_of(kOperand);
  // The same for either side. Nothing is loaded for latent values, which are read in the keys' tile.
  static constexpr uint32_t cache_bytes(abi::Side side) {
    return side == abi::kKey ? kCacheVectorBytes : kLatent ? 0 : kCacheVectorBytes * kValueDim / kKeyDim;
  }
  static constexpr uint32_t operand_bytes(abi::Side side) {
    return side == abi::kKey || kLatent ? kOperandVectorBytes : kValueDim * size_of(kOperand);
  }

  // The scores of a tile and the output must fit in a consumer's registers together, and two tiles in shared memory.
  static constexpr uint32_t kTileTokens = kKeyDim == abi::kMaxHeadDim ? 32 : kValueDim >= 256 ? 64 : 128;

  // As many tiles as shared memory has room for, beside the queries.
  static constexpr uint32_t kKeySlots = kWidens ? (kKeyDim == 64 ? 2 : 1) : kKeyDim == 64 ? 6 : kKeyDim == 128 ? 3 : 2;
  static constexpr uint32_t kValueSlots = !kConverts && kKeyDim == 256 ? 3 : kKeySlots;
  static constexpr uint32_t kFP8Slots = kKeyDim == 256 ? 3 : 4;

  // Whether a slot holds a consumer's sums, and each ring can do without one.
  static constexpr bool kLendsSlots = !kConverts && kKeyDim <= 128;

  // Where in its slot the loader puts a run of a tile that starts at `token`.
  static constexpr uint32_t landing_offset(uint32_t token, abi::Side side = abi::kKey) {
    constexpr uint32_t kHalf = kTileTokens / 2;
    return token * cache_bytes(side) +
           (kPacked ? (token / kHalf + 1) * kHalf * (kOperandVectorBytes - kCacheVectorBytes) : 0);
  }

  static constexpr uint32_t kThreads = (1 + kConsumers + kConverts) * kWarpgroupThreads;
  // A caller's strides take more of the loader's registers.
  static constexpr uint32_t kProducerRegisters =
      (kOnViews && !kConverts && kColumns < 256) || kKeyDim == abi::kUnequalKeyDim ? 56 : 40;
  static constexpr uint32_t kRestorerRegisters = kKeyDim == 256 ? 40 : 56;
  static constexpr uint32_t kWidenerRegisters = kPacked ? kRestorerRegisters : !kWidens ? 0 : kKeyDim == 256 ? 24 : 40;
  static constexpr uint32_t kConsumerRegisters =
      (kConverts ? 256 - kWidenerRegisters / 2 : 252) - kProducerRegisters / 2;
  static_assert(kProducerRegisters + kWidenerRegisters + kConsumers * kConsumerRegisters <= 65536 / kWarpgroupThreads);
};

// How many lanes copy a vector together, 16 bytes each at a time.
constexpr uint32_t lanes_for(uint32_t vector_bytes) { return std::gcd(vector_bytes / 16, kLanes); }

}  // namespace attnd::cuda
