// The contract's number formats. Every value of every one of them is also a float.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace attnd::reference {

enum class Format : uint8_t { kF32 = 1, kF16 = 2, kBF16 = 3, kFP8 = 4 };

// From the runtime's DType or the wire's, which are numbered alike.
template <typename DType>
constexpr Format format_of(DType dtype) {
  return static_cast<Format>(dtype);
}

// To nearest even, with finite values saturating. NaN and the infinities stay as they are.
float rounded(float value, Format format);
void round_all(std::span<float> values, Format format);

// The little-endian bytes of the rounded values. FP8 has no infinity, and gets NaN for one.
std::vector<std::byte> encode(std::span<const float> values, Format format);
std::vector<float> decode(std::span<const std::byte> bytes, Format format);

}  // namespace attnd::reference
