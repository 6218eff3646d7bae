// Brings a tile's keys or values from their pages into F32.
#if defined(ATTND_CPU_WIDEN) == defined(HWY_TARGET_TOGGLE)  // once an instruction set
#ifdef ATTND_CPU_WIDEN
#undef ATTND_CPU_WIDEN
#else
#define ATTND_CPU_WIDEN
#endif

#include <hwy/highway.h>

#include "attnd/kernels/cpu/tile.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename D, typename Half>
HWY_INLINE hn::Vec<D> load_widened(D floats, const Half* from) {
  return hn::PromoteTo(floats, hn::LoadU(hn::Rebind<Half, D>(), from));
}

// FP8 E4M3: a sign, 4 bits of exponent biased by 7, and 3 of mantissa. All ones is NaN.
template <typename D>
HWY_INLINE hn::Vec<D> load_widened(D floats, const uint8_t* from) {
  const hn::RebindToSigned<D> ints;
  const auto bits = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, D>(), from));
  const auto code = hn::And(bits, hn::Set(ints, 0x7F));
  const auto count = hn::ConvertTo(floats, code);
  const auto normal = hn::BitCast(floats, hn::ShiftLeft<23 - 3>(code) + hn::Set(ints, (127 - 7) << 23));
  const auto finite = hn::IfThenElse(count < hn::Set(floats, 8), count * hn::Set(floats, 0x1p-9F), normal);
  const auto magnitude = hn::IfThenElse(count == hn::Set(floats, 0x7F), hn::NaN(floats), finite);
  return hn::CopySignToAbs(magnitude, hn::BitCast(floats, hn::ShiftLeft<24>(bits)));
}

// Shuffled pages defeat the hardware's prefetcher. A page's vectors are asked for in the order of its bytes, which the
// swizzle makes a little different from the order of its tokens.
HWY_INLINE void prefetch(const Task& task, uint32_t position, abi::Side side) {
  constexpr uint32_t kLineBytes = 64;
  const uint32_t bytes = task.layout.vector_bytes();
  const size_t slot = position & (task.layout.page_size() - 1);
  const std::byte* vector = task.side(position, task.item.head, side) + slot * bytes;
  for (uint32_t byte = 0; byte < bytes; byte += kLineBytes) __builtin_prefetch(vector + byte, 0, 2);
}

template <typename Stored>
void widen_from(const Task& task, Range positions, Range next, abi::Side side, Workspace& work) {
  constexpr hn::CappedTag<float, 16 / sizeof(Stored)> kRun;  // no more than the pool keeps contiguous
  constexpr uint32_t kUnrolled = 64;
  const abi::PoolLayout layout = task.layout;  // copies, which the stores below cannot alias
  const size_t width = work.width;
  float* to = work.tile.data();
  for (uint32_t position = positions.begin; position < positions.end; ++position) {
    if (!next.empty()) prefetch(task, next.begin++, side);
    const std::byte* page = task.side(position, task.item.head, side);
    for (uint32_t block = 0; block < width / kUnrolled; ++block, to += kUnrolled) {
      for (uint32_t i = 0; i < kUnrolled; i += hn::MaxLanes(kRun)) {
        const std::byte* from = page + layout.slot_offset(position, (block * kUnrolled + i) * sizeof(Stored));
        hn::Store(load_widened(kRun, reinterpret_cast<const Stored*>(from)), kRun, to + i);
      }
    }
  }
}

// Fills `work.tile` with one side of `positions`, and prefetches that side of `next`.
HWY_INLINE void widen(const Task& task, Range positions, Range next, abi::Side side, Workspace& work) {
  switch (task.layout.dtype) {
    case DType::kFP8: return widen_from<uint8_t>(task, positions, next, side, work);
    case DType::kF16: return widen_from<hwy::float16_t>(task, positions, next, side, work);
    default: return widen_from<hwy::bfloat16_t>(task, positions, next, side, work);
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
