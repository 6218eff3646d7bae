#include "attnd/kernels/cpu/attention/formats.h"

#include <bit>
#include <cstdint>

namespace attnd::cpu {
namespace {

constexpr uint32_t kF32Mantissa = 23;
constexpr uint32_t kF32Bias = 127;
constexpr uint32_t kF32Sign = 0x80000000;
constexpr uint32_t kF32Infinity = 0x7F800000;
constexpr uint32_t kF32NaN = 0x7FC00000;

// A format narrower than F32. `kLargest` is the code of its largest finite value.
template <typename Bits, uint32_t kMantissa, uint32_t kBias, uint32_t kLargest>
struct Narrow {
  using Stored = Bits;
  static constexpr uint32_t kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr uint32_t kNaN = ~kF32Sign >> kSignShift;
  static constexpr uint32_t kInfinity = kLargest + 1;  // in FP8, that is the NaN
  static constexpr bool kHasInfinity = kInfinity != kNaN;
  static constexpr uint32_t kDropped = kF32Mantissa - kMantissa;
  static constexpr uint32_t kRebias = (kF32Bias - kBias) << kF32Mantissa;
  static constexpr uint32_t kSmallestNormal = 1U << kMantissa;
  // The F32 whose last place is worth this format's smallest subnormal: adding it rounds to a count of those.
  static constexpr uint32_t kCounter = kRebias + ((kDropped + 1) << kF32Mantissa);

  static constexpr uint32_t widen_normal(uint32_t code) { return (code << kDropped) + kRebias; }

  static float decode(Bits bits) {
    const uint32_t code = bits & kNaN;
    const float subnormal = std::bit_cast<float>(kCounter + code) - std::bit_cast<float>(kCounter);
    uint32_t wide = code < kSmallestNormal ? std::bit_cast<uint32_t>(subnormal) : widen_normal(code);
    if (code > kLargest) wide = kHasInfinity && code == kInfinity ? kF32Infinity : kF32NaN;
    return std::bit_cast<float>(wide | (uint32_t{bits} << kSignShift & kF32Sign));
  }

  static Bits encode(float value) {
    const uint32_t sign = std::bit_cast<uint32_t>(value) & kF32Sign;
    const uint32_t wide = std::bit_cast<uint32_t>(value) & ~kF32Sign;
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::abs(value) + std::bit_cast<float>(kCounter)) - kCounter;
    const uint32_t to_even = (1U << (kDropped - 1)) - 1 + (wide >> kDropped & 1);
    const uint32_t normal = std::min((wide - kRebias + to_even) >> kDropped, kLargest);
    uint32_t code = wide < widen_normal(kSmallestNormal) ? subnormal : normal;
    if (wide >= kF32Infinity) code = wide == kF32Infinity ? kInfinity : kNaN;
    return static_cast<Bits>(code | sign >> kSignShift);
  }
};

using F16 = Narrow<uint16_t, 10, 15, 0x7BFF>;
using FP8 = Narrow<uint8_t, 3, 7, 0x7E>;

// The top half of an F32. A value that goes from bf16 to bf16 keeps its bits, even if it is NaN.
struct BF16 : Narrow<uint16_t, 7, 127, 0x7F7F> {
  static float decode(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << kDropped); }
  static uint16_t encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return bits % (1 << kDropped) == 0 ? bits >> kDropped : Narrow::encode(value);
  }
};

struct F32 {
  using Stored = float;
  static float decode(float value) { return value; }
  static float encode(float value) { return value; }
};

void with_format(DType dtype, auto use) {
  switch (dtype) {
    case DType::kF16: return use(F16{});
    case DType::kBF16: return use(BF16{});
    case DType::kFP8: return use(FP8{});
    default: return use(F32{});
  }
}

}  // namespace

void load(DType dtype, const void* array, size_t first, std::span<float> values) {
  with_format(dtype, [&]<typename Format>(Format) {
    const auto* from = static_cast<const typename Format::Stored*>(array) + first;
    std::transform(from, from + values.size(), values.begin(), [](auto bits) { return Format::decode(bits); });
  });
}

void store(DType dtype, void* array, size_t first, std::span<const float> values) {
  with_format(dtype, [&]<typename Format>(Format) {
    auto* to = static_cast<typename Format::Stored*>(array) + first;
    std::transform(values.begin(), values.end(), to, [](float value) { return Format::encode(value); });
  });
}

}  // namespace attnd::cpu
