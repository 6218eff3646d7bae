// Which instantiation of a kernel serves a layout.
#pragma once

#include "attnd/kernels/cuda/attention/context.h"

namespace attnd::cuda {

// `instance` takes the cache's dtype, its packing and the width of a key, as template arguments.
Kernel choose_kernel(const abi::PoolLayout& layout, auto instance) {
  const uint32_t width = layout.width(abi::kKey);
  const auto of_format = [&]<DType kCache, bool kPacked = false>() {
    const auto of_width = [&]<uint32_t kWidth>() { return instance.template operator()<kCache, kPacked, kWidth>(); };
    if constexpr (kCache != DType::kFP8 && !kPacked) {
      if (width == abi::kUnequalKeyDim) return of_width.template operator()<abi::kUnequalKeyDim>();
      if (width == abi::kMaxHeadDim) return of_width.template operator()<abi::kMaxHeadDim>();
      if (width == abi::kLatentDim) return of_width.template operator()<abi::kLatentDim>();
    }
    if (width == 64) return of_width.template operator()<64>();
    return width == 128 ? of_width.template operator()<128>() : of_width.template operator()<256>();
  };
  if (layout.packed) return of_format.template operator()<DType::kBF16, true>();
  switch (layout.dtype) {
    case DType::kBF16: return of_format.template operator()<DType::kBF16>();
    case DType::kF16: return of_format.template operator()<DType::kF16>();
    default: return of_format.template operator()<DType::kFP8>();
  }
}

inline abi::Geometry geometry_of(const Kernel& kernel, const abi::PoolLayout& layout, int multiprocessors) {
  return {.blocks = std::min<uint32_t>(multiprocessors, kMostBlocks),
          .tile_tokens = kernel.tile_tokens,
          .item_queries = layout.item_queries()};
}

}  // namespace attnd::cuda
