// Conversions between F32 and the formats of tensors and of the cache.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>

#include "attnd/kernels/abi/dtype.h"

namespace attnd::cpu {

// Rounds to F32 without letting a finite value become infinite. A product or quotient of two F32 values that is worked
// out in double and rounded here has the bits of the F32 operation, wherever that does not overflow.
inline float saturate(double x) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::isinf(x) ? x : std::clamp(x, -kLargest, kLargest));
}

// Both take `array` from element `first` on.
void load(DType dtype, const void* array, size_t first, std::span<float> values);
// Rounds to nearest even. Finite values saturate, and infinity becomes NaN in FP8, which has none.
void store(DType dtype, void* array, size_t first, std::span<const float> values);

}  // namespace attnd::cpu
