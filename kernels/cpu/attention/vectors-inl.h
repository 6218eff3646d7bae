// Reads a tile's keys or values from their pages straight into F32 registers.
#if defined(ATTND_CPU_VECTORS) == defined(HWY_TARGET_TOGGLE)  // once an instruction set
#ifdef ATTND_CPU_VECTORS
#undef ATTND_CPU_VECTORS
#else
#define ATTND_CPU_VECTORS
#endif

#include <hwy/highway.h>

#include "attnd/kernels/cpu/attention/products-inl.h"
#include "attnd/kernels/cpu/attention/tile.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

constexpr hn::Rebind<int16_t, decltype(kFloats)> kHalves;

// FP8 E4M3 is F16 with one bit fewer of exponent, and so a bias that is less by 8. All ones is NaN.
HWY_INLINE Floats widen_fp8(hn::Vec<decltype(kHalves)> sign_extended) {
  const auto spare_bit = hn::Set(kHalves, 0x4000);
  const auto finite = hn::AndNot(spare_bit, hn::ShiftLeft<7>(sign_extended));
  const auto carry_if_nan = hn::And(finite + hn::Set(kHalves, 1 << 7), spare_bit);
  const auto f16 = hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kFloats)>(), hn::Or(finite, carry_if_nan));
  return hn::PromoteTo(kFloats, f16) * hn::Set(kFloats, 1 << 8);
}

// A matrix with a row for each of a tile's tokens, of which it has those at `positions`.
// `Stored` is one of Highway's 16-bit floats, or int8_t for FP8.
template <typename Stored>
class Vectors {
 public:
  Vectors(const Task& task, Range positions, abi::Side side)
      : pool_(task.pool), column_bytes_(task.layout.slot_offset(0, kColumnBytes, side)) {
    if (task.views != nullptr || task.layout.packed) {
      copy(task, positions, side);
      return;
    }
    for (uint32_t position = positions.begin; position < positions.end; ++position) {
      const size_t page = task.side(position, task.item.head, side) - pool_;
      starts_[position % kTileTokens] = page + task.layout.slot_offset(position, 0, side);
    }
  }

  HWY_INLINE Floats load(size_t token, size_t dim) const {
    if constexpr (sizeof(Stored) == 1) {
      return widen_fp8(hn::PromoteTo(kHalves, hn::LoadU(hn::Rebind<Stored, decltype(kFloats)>(), at(token, dim))));
    } else {
      constexpr hn::Rebind<Stored, decltype(kFloats)> kStored;
#if HWY_MAX_BYTES == 64  // the swizzle may have swapped the two runs of 16 bytes that fill a register
      constexpr hn::Half<decltype(kHalves)> kRun;
      const auto run = [&](size_t from) { return reinterpret_cast<const int16_t*>(at(token, from)); };
      const auto bits = hn::Combine(kHalves, hn::LoadU(kRun, run(dim + 8)), hn::LoadU(kRun, run(dim)));
#else
      const auto bits = hn::LoadU(kHalves, reinterpret_cast<const int16_t*>(at(token, dim)));
#endif
      return hn::PromoteTo(kFloats, hn::BitCast(kStored, bits));
    }
  }

 private:
  static constexpr uint32_t kColumnBytes = 128;

  // For packed vectors, and for a caller's, which have neither the padding nor the alignment that `load` needs.
  void copy(const Task& task, Range positions, abi::Side side) {
    const size_t stored = task.layout.dim(side) * sizeof(Stored);
    const size_t padded = task.layout.width(side) * sizeof(Stored);
    for (uint32_t position = positions.begin; position < positions.end; ++position) {
      const uint32_t token = position % kTileTokens;
      std::byte* to = &copy_[starts_[token] = token * padded];
      if (task.layout.packed) {
        task.slot(position, task.item.head, side).read(to);
      } else {
        std::fill(std::copy_n(task.in_view(position, task.item.head, side), stored, to), to + padded, std::byte{});
      }
    }
    pool_ = copy_.data();
    column_bytes_ = kColumnBytes;
  }

  // `slot_offset`, with the token's part worked out once. In a plain layout the XOR is an addition.
  HWY_INLINE const Stored* at(size_t token, size_t dim) const {
    const size_t byte = dim * sizeof(Stored);
    const size_t offset = (starts_[token] ^ byte % kColumnBytes) + byte / kColumnBytes * column_bytes_;
    return reinterpret_cast<const Stored*>(pool_ + offset);
  }

  const std::byte* pool_;
  size_t column_bytes_;
  std::array<size_t, kTileTokens> starts_;
  std::array<std::byte, sizeof(Stored) * kTileTokens * abi::kLatentDim> copy_;
};

// Shuffled pages defeat the hardware's prefetcher. This asks for a token's share of its page, which under the swizzle
// is parts of its neighbours' vectors as well as of its own.
HWY_INLINE void prefetch(const Task& task, uint32_t position) {
  constexpr uint32_t kLineBytes = 64;
  if (task.views != nullptr) return;
  const size_t slot = position & (task.layout.page_size() - 1);
  const std::byte* keys = task.side(position, task.item.head, abi::kKey);
  for (uint32_t side = 0; side < task.layout.sides(); ++side) {
    const uint32_t bytes = task.layout.vector_bytes(static_cast<abi::Side>(side));
    const std::byte* first = keys + size_t{side} * task.layout.side_bytes() + slot * bytes;
    for (uint32_t byte = 0; byte < bytes; byte += kLineBytes) __builtin_prefetch(first + byte, 0, 2);
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
