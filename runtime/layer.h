// The rules for one layer's shape, which the engine and ops::Attention have in common.
#pragma once

#include <bit>

#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/abi/window.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/refuse.h"

namespace attnd {

inline abi::Window window_of(uint32_t window, uint32_t chunk) {
  return chunk != 0 ? abi::Window::chunked(chunk) : abi::Window::sliding(window);
}

// Of a step on that layer, which may ask for a narrower one.
inline abi::Window window_of(const LayerConfig& layer, uint32_t of_step) {
  return window_of(of_step != 0 ? of_step : layer.window, layer.chunk);
}

// Of one page of that one layer.
inline abi::PoolLayout layout_of(const LayerConfig& layer, uint32_t page_size, DType dtype, bool packed) {
  const uint32_t page_shift = std::countr_zero(page_size);
  return {1, 1, layer.kv_heads, layer.head_dim, page_shift, dtype, packed, layer.value_dim(), layer.latent};
}

inline Objection validate_layer(const LayerConfig& layer, uint32_t multiple) {
  const auto check = [&](const char* name, uint32_t dim, uint32_t most) -> Objection {
    if (dim != 0 && dim % multiple == 0 && dim <= most) return {};
    return malformed("{} is {}, but must be a multiple of {} up to {}", name, dim, multiple, most);
  };
  if (layer.window != 0 && layer.chunk != 0) return malformed("window and chunk are both set, but only one may be");
  if (layer.latent && layer.v_dim == 0) return malformed("latent is set, but v_dim is missing");
  return first_of(check("head_dim", layer.head_dim, layer.latent ? abi::kLatentDim : abi::kMaxHeadDim),
                  check("v_dim", layer.value_dim(), std::min(layer.head_dim, abi::kMaxHeadDim)));
}

inline Objection validate_dtype(const LayerConfig& layer, DType cache) {
  if (cache != DType::kFP8 || (!layer.latent && layer.head_dim <= abi::kMostPlainDim)) return {};
  return malformed("the cache is fp8, but latent keys, and heads of more than {}, need bf16 or f16",
                   abi::kMostPlainDim);
}

}  // namespace attnd
