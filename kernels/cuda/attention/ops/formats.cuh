// Conversions between F32 and the formats of tensors and of the cache, four elements at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cstddef>
#include <type_traits>

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

// Four elements as they are stored, in as many of the words as that takes.
using Quad = uint4;

// Limits a finite value, and leaves infinities and NaN as they are.
ATTND_DEVICE float saturate(float value, float most) {
  return fabsf(value) > most && fabsf(value) < INFINITY ? copysignf(most, value) : value;
}

// The largest finite value of a 16-bit format.
template <DType kType>
constexpr float kMost = kType == DType::kBF16 ? 0x1.FEp127F : 65504;

// By a warp. It is quick where no value is too large for the format.
template <DType kType, uint32_t kCount>
ATTND_DEVICE void saturate_all(float (&values)[kCount]) {
  if (kType == DType::kF32) return;
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  if (__all_sync(kAllLanes, largest <= kMost<kType>)) return;
#pragma unroll
  for (float& value : values) value = saturate(value, kMost<kType>);
}

// Takes back an overflow in a result whose operands were finite.
ATTND_DEVICE float without_overflow(float result, bool from_finite) {
  return from_finite ? fminf(fmaxf(result, -FLT_MAX), FLT_MAX) : result;
}

// Rounds to nearest even, without saturating.
template <DType kType>
ATTND_DEVICE uint32_t pack(float low, float high) {
  uint32_t bits;
  if constexpr (kType == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

ATTND_DEVICE uint2 fp8_to_f16(uint32_t bits) {
  uint2 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(wide.x), "=r"(wide.y)
      : "r"(bits));
  return wide;
}

// With kKeepsNaN, even a NaN that came from bf16 has its old bits in bf16.
template <DType kType, bool kKeepsNaN>
ATTND_DEVICE Quad encode(const float* x) {
  if constexpr (kType == DType::kF32) {
    return {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  } else if constexpr (kType == DType::kFP8) {
    const auto code = [&](int i) { return isinf(x[i]) ? NAN : x[i]; };  // it has no infinity
    return {__nv_fp8x4_e4m3(float4{code(0), code(1), code(2), code(3)}).__x};
  } else if constexpr (kType == DType::kBF16 && kKeepsNaN) {
    const auto own = [&](int i) {
      return __float_as_uint(x[i]) % 0x10000 == 0 ? __float_as_uint(x[i])
                                                  : pack<kType>(0, saturate(x[i], kMost<kType>));
    };
    return {__byte_perm(own(0), own(1), 0x7632), __byte_perm(own(2), own(3), 0x7632)};
  } else {
    return {pack<kType>(saturate(x[0], kMost<kType>), saturate(x[1], kMost<kType>)),
            pack<kType>(saturate(x[2], kMost<kType>), saturate(x[3], kMost<kType>))};
  }
}

template <DType kType>
ATTND_DEVICE void decode(Quad quad, float* x) {
  if constexpr (kType == DType::kF32) {
    const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
    for (int i = 0; i < 4; ++i) x[i] = __uint_as_float(words[i]);
  } else if constexpr (kType == DType::kFP8) {
    const uint2 wide = fp8_to_f16(quad.x);
    decode<DType::kF16>({wide.x, wide.y}, x);
  } else {
    const uint32_t halves[] = {quad.x, quad.x >> 16, quad.y, quad.y >> 16};
    for (int i = 0; i < 4; ++i) {
      x[i] = kType == DType::kBF16 ? __uint_as_float(halves[i] << 16) : __half2float(__ushort_as_half(halves[i]));
    }
  }
}

template <DType kType>
ATTND_DEVICE Quad load_quad(const std::byte* from) {
  if constexpr (size_of(kType) == 4) {
    return __ldcg(reinterpret_cast<const uint4*>(from));
  } else if constexpr (size_of(kType) == 2) {
    const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(from));
    return {bits.x, bits.y};
  } else {
    return {__ldcg(reinterpret_cast<const uint32_t*>(from))};
  }
}

template <DType kType>
ATTND_DEVICE void store_quad(std::byte* to, Quad quad) {
  if constexpr (size_of(kType) == 4) {
    *reinterpret_cast<uint4*>(to) = quad;
  } else if constexpr (size_of(kType) == 2) {
    *reinterpret_cast<uint2*>(to) = {quad.x, quad.y};
  } else {
    *reinterpret_cast<uint32_t*>(to) = quad.x;
  }
}

// These two are for the formats of outputs.
template <DType kType>
ATTND_DEVICE void store_pair(std::byte* to, float low, float high) {
  if constexpr (kType == DType::kF32) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(to) = pack<kType>(low, high);
  }
}

template <DType kType>
ATTND_DEVICE void copy_quad(std::byte* to, const std::byte* from) {
  using Words = std::conditional_t<kType == DType::kF32, uint4, uint2>;
  *reinterpret_cast<Words*>(to) = *reinterpret_cast<const Words*>(from);
}

template <DType kType>
using Format = std::integral_constant<DType, kType>;

// Calls `use` with a tensor's dtype as a constant. On views it has 16 bits, and is the cache's unless that is FP8.
template <typename V, typename Use>
ATTND_DEVICE void with_format(DType dtype, Use use) {
  if constexpr (V::kOnViews && !V::kWidens) {
    use(Format<V::kCache>{});
  } else if (dtype == DType::kBF16) [[likely]] {  // keeps the code of a common step together
    use(Format<DType::kBF16>{});
  } else if (V::kOnViews || dtype == DType::kF16) {
    use(Format<DType::kF16>{});
  } else {
    use(Format<DType::kF32>{});
  }
}

}  // namespace attnd::cuda
