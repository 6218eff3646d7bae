// Register-blocked products of small F32 matrices, whose rows are aligned and a multiple of 64 long.
// The right-hand matrix is anything with `load(row, column)`.
#if defined(ATTND_CPU_PRODUCTS) == defined(HWY_TARGET_TOGGLE)  // once an instruction set
#ifdef ATTND_CPU_PRODUCTS
#undef ATTND_CPU_PRODUCTS
#else
#define ATTND_CPU_PRODUCTS
#endif

#include <hwy/highway.h>

#include "attnd/kernels/cpu/attention/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<hn::ScalableTag<float>>;
constexpr size_t kLanes = hn::MaxLanes(kFloats);

// A block's sums take half the registers, of which AVX-512 has 32 and the others 16.
constexpr size_t kBlockRows = 4;
constexpr size_t kBlockVectors = kLanes == 16 ? 4 : 2;

// How much of a row one turn of a loop takes. Unrolling that far makes most of an address a constant.
constexpr size_t kTurn = 64;

struct Dense {
  const float* data;
  size_t width;

  HWY_INLINE Floats load(size_t row, size_t column) const { return hn::Load(kFloats, data + row * width + column); }
};

// Calls `visit<rows>(first)` for blocks of rows that add up to [0, count).
HWY_INLINE void for_each_block(size_t count, auto visit) {
  size_t first = 0;
  for (; first + kBlockRows <= count; first += kBlockRows) visit.template operator()<kBlockRows>(first);
  if (count - first == 3) visit.template operator()<3>(first);
  if (count - first == 2) visit.template operator()<2>(first);
  if (count - first == 1) visit.template operator()<1>(first);
}

HWY_INLINE void multiply(float* row, size_t width, float factor) {
  for (size_t i = 0; i < width; i += kLanes) {
    hn::Store(hn::Load(kFloats, row + i) * hn::Set(kFloats, factor), kFloats, row + i);
  }
}

// out[row * out_stride] = a[row] . b[b_row]
template <size_t kRows>
HWY_INLINE void dot(const float* a, const auto& b, size_t b_row, size_t width, float* out, size_t out_stride) {
  Floats sums[kRows];
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  for (size_t turn = 0; turn < width / kTurn; ++turn) {
    for (size_t v = 0; v < kTurn / kLanes; ++v) {
      const size_t column = turn * kTurn + v * kLanes;
      const Floats shared = b.load(b_row, column);
      for (size_t row = 0; row < kRows; ++row) {
        sums[row] = hn::MulAdd(hn::Load(kFloats, a + row * width + column), shared, sums[row]);
      }
    }
  }
  for (size_t row = 0; row < kRows; ++row) out[row * out_stride] = hn::GetLane(hn::SumOfLanes(kFloats, sums[row]));
}

// c[row] += a[row][i] * b[i], over i in `inner`. The rows of b and c are `width` long.
template <size_t kRows>
void add_product(const float* a, size_t a_stride, Range inner, const auto& b, float* c, size_t width) {
  for (size_t column = 0; column < width; column += kBlockVectors * kLanes) {
    Floats sums[kRows][kBlockVectors];
    for (auto& row : sums) {
      for (Floats& sum : row) sum = hn::Zero(kFloats);
    }
    for (size_t i = inner.begin; i < inner.end; ++i) {
      for (size_t v = 0; v < kBlockVectors; ++v) {
        const Floats shared = b.load(i, column + v * kLanes);
        for (size_t row = 0; row < kRows; ++row) {
          sums[row][v] = hn::MulAdd(hn::Set(kFloats, a[row * a_stride + i]), shared, sums[row][v]);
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
