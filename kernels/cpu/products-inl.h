// Register-blocked products of small F32 matrices, whose rows are aligned and a multiple of 64 long.
#if defined(ATTND_CPU_PRODUCTS) == defined(HWY_TARGET_TOGGLE)  // once an instruction set
#ifdef ATTND_CPU_PRODUCTS
#undef ATTND_CPU_PRODUCTS
#else
#define ATTND_CPU_PRODUCTS
#endif

#include <hwy/highway.h>

#include "attnd/kernels/cpu/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<hn::ScalableTag<float>>;
constexpr size_t kLanes = hn::MaxLanes(kFloats);

// A block's sums take half the registers, of which AVX-512 has 32 and the others 16.
constexpr size_t kBlockRows = 4;
constexpr size_t kBlockVectors = kLanes == 16 ? 4 : 2;

// Calls `visit<rows>(first)` for blocks of rows that add up to [0, count).
HWY_INLINE void for_each_block(size_t count, auto visit) {
  size_t first = 0;
  for (; first + kBlockRows <= count; first += kBlockRows) visit.template operator()<kBlockRows>(first);
  for (; first < count; ++first) visit.template operator()<1>(first);
}

HWY_INLINE void multiply(float* row, size_t width, float factor) {
  for (size_t i = 0; i < width; i += kLanes) {
    hn::Store(hn::Load(kFloats, row + i) * hn::Set(kFloats, factor), kFloats, row + i);
  }
}

// out[row * out_stride] = a[row] . b
template <size_t kRows>
HWY_INLINE void dot(const float* a, const float* b, size_t width, float* out, size_t out_stride) {
  Floats sums[kRows];
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  for (size_t i = 0; i < width; i += kLanes) {
    const Floats shared = hn::Load(kFloats, b + i);
    for (size_t row = 0; row < kRows; ++row) {
      sums[row] = hn::MulAdd(hn::Load(kFloats, a + row * width + i), shared, sums[row]);
    }
  }
  for (size_t row = 0; row < kRows; ++row) out[row * out_stride] = hn::GetLane(hn::SumOfLanes(kFloats, sums[row]));
}

// c[row] += a[row][i] * b[i], over i in `inner`. The rows of b and c are `width` long.
template <size_t kRows>
void add_product(const float* a, size_t a_stride, Range inner, const float* b, float* c, size_t width) {
  for (size_t column = 0; column < width; column += kBlockVectors * kLanes) {
    Floats sums[kRows][kBlockVectors];
    for (auto& row : sums) {
      for (Floats& sum : row) sum = hn::Zero(kFloats);
    }
    for (size_t i = inner.begin; i < inner.end; ++i) {
      for (size_t row = 0; row < kRows; ++row) {
        const Floats factor = hn::Set(kFloats, a[row * a_stride + i]);
        for (size_t v = 0; v < kBlockVectors; ++v) {
          sums[row][v] = hn::MulAdd(factor, hn::Load(kFloats, b + i * width + column + v * kLanes), sums[row][v]);
        }
      }
    }
    for (size_t row = 0; row < kRows; ++row) {
      for (size_t v = 0; v < kBlockVectors; ++v) {
        float* to = c + row * width + column + v * kLanes;
        hn::Store(hn::Load(kFloats, to) + sums[row][v], kFloats, to);
      }
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
