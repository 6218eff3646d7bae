#include "attnd/tests/reference/formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace attnd::reference {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();
constexpr uint32_t kSign = 1U << 31;

constexpr float power_of_two(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }

// A format narrower than a float, held in a `Code`: a sign, an exponent with this bias, and a mantissa.
template <typename CodeType, int kMantissaBits, int kBias, uint32_t kLargestCode>
struct Narrow {
  using Code = CodeType;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int kSignShift = 32 - 8 * sizeof(Code);
  static constexpr uint32_t kNanCode = ~kSign >> kSignShift;
  static constexpr bool kHasInfinity = kLargestCode + 1 != kNanCode;
  // Multiplying by this lines a float's exponent up with the format's, subnormals included.
  static constexpr float kRebias = power_of_two(kBias - 127);
  static constexpr float kLargest = std::bit_cast<float>(kLargestCode << kDropped) / kRebias;

  static float rounded(float value) {
    const float size = std::min(std::abs(value), kLargest);
    const float binade = std::bit_cast<float>(std::bit_cast<uint32_t>(size) & 0x7F800000);
    // The last bit of a double this large is worth one step of the format, so adding it does the rounding.
    const double large = std::max(binade, power_of_two(1 - kBias)) * double{power_of_two(52 - kMantissaBits)};
    const float nearest = std::copysign(static_cast<float>(size + large - large), value);
    return std::abs(value) < kFloatInfinity ? nearest : value;
  }

  static Code encode(float value) {
    const uint32_t finite = std::bit_cast<uint32_t>(std::abs(rounded(value)) * kRebias) >> kDropped;
    const uint32_t size = std::isnan(value) ? kNanCode : std::min(finite, kLargestCode + 1);
    return static_cast<Code>((std::bit_cast<uint32_t>(value) & kSign) >> kSignShift | size);
  }

  static float decode(Code code) {
    const uint32_t size = code & kNanCode;
    const float other = kHasInfinity && size == kLargestCode + 1 ? kFloatInfinity : std::nanf("");
    const float value = size <= kLargestCode ? std::bit_cast<float>(size << kDropped) * (1 / kRebias) : other;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (uint32_t{code} << kSignShift & kSign));
  }
};

struct F32 {
  using Code = float;
  static float rounded(float value) { return value; }
  static float encode(float value) { return value; }
  static float decode(float code) { return code; }
};

template <typename Visitor>
auto visit(Format format, Visitor visitor) {
  switch (format) {
    case Format::kF16: return visitor(Narrow<uint16_t, 10, 15, 0x7BFF>{});
    case Format::kBF16: return visitor(Narrow<uint16_t, 7, 127, 0x7F7F>{});
    case Format::kFP8: return visitor(Narrow<uint8_t, 3, 7, 0x7E>{});
    default: return visitor(F32{});
  }
}

}  // namespace

float rounded(float value, Format format) {
  round_all({&value, 1}, format);
  return value;
}

void round_all(std::span<float> values, Format format) {
  visit(format, [values]<typename F>(F) {
    for (float& value : values) value = F::rounded(value);
  });
}

std::vector<std::byte> encode(std::span<const float> values, Format format) {
  return visit(format, [values]<typename F>(F) {
    std::vector<std::byte> bytes(values.size() * sizeof(typename F::Code));
    std::byte* next = bytes.data();
    for (const float value : values) {
      const typename F::Code code = F::encode(value);
      std::memcpy(next, &code, sizeof(code));
      next += sizeof(code);
    }
    return bytes;
  });
}

std::vector<float> decode(std::span<const std::byte> bytes, Format format) {
  return visit(format, [bytes]<typename F>(F) {
    std::vector<float> values(bytes.size() / sizeof(typename F::Code));
    const std::byte* next = bytes.data();
    for (float& value : values) {
      typename F::Code code;
      std::memcpy(&code, next, sizeof(code));
      next += sizeof(code);
      value = F::decode(code);
    }
    return values;
  });
}

}  // namespace attnd::reference
