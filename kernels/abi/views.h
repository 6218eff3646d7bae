// A caller's own tensors and pool, used where they lie. Strides are in bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attnd/kernels/abi/pool.h"

namespace attnd::abi {

// [token][head], each a vector or a number.
struct TensorView {
  std::byte* data;
  uint64_t token_stride;
  uint64_t head_stride;
  uint32_t heads;

  // `index` is token * heads + head, as in a dense tensor.
  constexpr uint64_t offset(uint32_t index) const { return index / heads * token_stride + index % heads * head_stride; }
  constexpr std::byte* at(uint32_t index) const { return data + offset(index); }
};

struct CacheFormat {
  DType dtype;
  bool packed = false;
};

// The keys or the values of a pool: [page][slot][K/V head], with no padding and no swizzle. A packed pool's pages are
// as in attnd's own, and only the slots that start a group can be found this way.
struct CacheView {
  std::byte* data;
  uint64_t head_stride;
  uint32_t page_stride;
  uint32_t slot_stride;

  constexpr std::byte* at(uint32_t page, uint32_t slot, uint32_t head) const {
    return data + head * head_stride + uint64_t{page} * page_stride + uint64_t{slot} * slot_stride;
  }
};

// What an FP8 cache's keys or values must be multiplied by.
struct Scale {
  const float* by_head = nullptr;  // takes the place of `value`
  uint32_t stride = 0;             // in floats
  float value = 1;

  constexpr float of(uint32_t head) const { return by_head != nullptr ? by_head[head * stride] : value; }
};

struct Views {
  TensorView q;
  TensorView k;  // null, with v, to attend only
  TensorView v;  // also null in a latent layer, whose two CacheViews are the same
  TensorView out;
  TensorView lse;  // may be null
  uint32_t tokens;

  CacheView cache[2];  // by Side
  uint32_t pages;
  Scale scales[2];     // by Side
  const float* sinks;  // by query head; may be null
};

}  // namespace attnd::abi
