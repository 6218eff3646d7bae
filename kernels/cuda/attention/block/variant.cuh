// The sizes of one instantiation of the kernel.
#pragma once

#include "attnd/kernels/abi/plan.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

constexpr uint32_t kConsumers = 2;  // warpgroups

template <DType kCacheType, bool kWithPacking, uint32_t kPaddedDim, bool kWithTimeline, bool kWithViews = false>
struct Variant {
  static constexpr DType kCache = kCacheType;
  static constexpr uint32_t kDim = kPaddedDim;
  static constexpr bool kKeepsTimeline = kWithTimeline;
  // The pool, the tables and the tensors are a caller's, and the context is a ViewContext. Such a step has no rotation,
  // no read-back and no staged inputs.
  static constexpr bool kOnViews = kWithViews;

  // FP8 tiles are widened to f16 before the tensor cores see them, by a warpgroup of their own.
  static constexpr bool kWidens = kCache == DType::kFP8;
  // And packed ones are restored to bf16.
  static constexpr bool kPacked = kWithPacking;
  static constexpr bool kConverts = kWidens || kPacked;
  static constexpr uint32_t kSpan = abi::PackedGroup::of(kDim).span;
  static constexpr DType kOperand = kWidens ? DType::kF16 : kCache;
  static constexpr uint32_t kCacheVectorBytes =
      abi::PoolLayout{.head_dim = kDim, .dtype = kCache, .packed = kPacked}.vector_bytes();
  static constexpr uint32_t kOperandVectorBytes = kDim * size_of(kOperand);

  // The scores of a tile and the output must fit in a consumer's registers together.
  static constexpr uint32_t kTileTokens = kDim == 256 ? 64 : 128;

  // As many tiles as shared memory has room for, beside the queries.
  static constexpr uint32_t kValueSlots = kWidens ? (kDim == 64 ? 2 : 1)
                                                  : (kDim == 64               ? 6
                                                     : kPacked && kDim == 256 ? 2
                                                                              : 3);
  static constexpr uint32_t kKeySlots = !kWidens && kDim == 256 ? 2 : kValueSlots;
  static constexpr uint32_t kFP8Slots = kDim == 256 ? 3 : 4;

  // Whether a slot holds a consumer's sums, and each ring can do without one.
  static constexpr bool kLendsSlots = !kConverts && kDim <= 128;

  // Where in its slot the loader puts a run of a tile that starts at `token`.
  static constexpr uint32_t landing_offset(uint32_t token) {
    constexpr uint32_t kHalf = kTileTokens / 2;
    return token * kCacheVectorBytes +
           (kPacked ? (token / kHalf + 1) * kHalf * (kOperandVectorBytes - kCacheVectorBytes) : 0);
  }

  static constexpr uint32_t kThreads = (1 + kConsumers + kConverts) * kWarpgroupThreads;
  // A caller's strides take more of the loader's registers.
  static constexpr uint32_t kProducerRegisters = kOnViews && !kConverts && kDim < 256 ? 56 : 40;
  static constexpr uint32_t kRestorerRegisters = kDim == 256 ? 40 : 56;
  static constexpr uint32_t kWidenerRegisters = kPacked ? kRestorerRegisters : !kWidens ? 0 : kDim == 256 ? 24 : 40;
  static constexpr uint32_t kConsumerRegisters =
      (kConverts ? 256 - kWidenerRegisters / 2 : 252) - kProducerRegisters / 2;
  static_assert(kProducerRegisters + kWidenerRegisters + kConsumers * kConsumerRegisters <= 65536 / kWarpgroupThreads);
};

}  // namespace attnd::cuda
