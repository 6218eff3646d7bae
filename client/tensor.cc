#include "attnd/client/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>

namespace attnd::client {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are little-endian on the wire");

// bits / 2^dropped, rounded to nearest even. A carry out of a mantissa raises the exponent, as it should.
constexpr uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

uint16_t to_bf16(float x) { return std::isnan(x) ? 0x7fc0 : round_off(std::bit_cast<uint32_t>(x), 16); }

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint32_t kF16Sign = 0x8000;
constexpr uint32_t kF16Infinity = 0x7c00;
constexpr uint32_t kF16SmallestNormal = 0x0400;
constexpr uint32_t kF16Rebias = (127 - 15) << 23;

uint16_t to_f16(float x) {
  if (std::isnan(x)) return 0x7e00;
  const uint32_t sign = std::signbit(x) ? kF16Sign : 0;
  const float size = std::abs(x);
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  return sign | std::min(round_off(std::bit_cast<uint32_t>(size) - kF16Rebias, 13), kF16Infinity);
}

float from_f16(uint16_t bits) {
  const uint32_t magnitude = bits & ~kF16Sign;
  const uint32_t rebias = magnitude >= kF16Infinity ? 2 * kF16Rebias : kF16Rebias;
  const float size = magnitude < kF16SmallestNormal ? static_cast<float>(magnitude) * 0x1p-24F
                                                    : std::bit_cast<float>((magnitude << 13) + rebias);
  return (bits & kF16Sign) != 0 ? -size : size;
}

void require_wire_dtype(v1::DType dtype) {
  if (dtype != v1::DTYPE_F32 && dtype != v1::DTYPE_F16 && dtype != v1::DTYPE_BF16) {
    throw std::invalid_argument(std::string("a tensor must be f32, f16 or bf16, not ") + name_of(dtype));
  }
}

}  // namespace

size_t size_of(v1::DType dtype) { return dtype == v1::DTYPE_F32 ? 4 : dtype == v1::DTYPE_FP8_E4M3 ? 1 : 2; }

const char* name_of(v1::DType dtype) {
  switch (dtype) {
    case v1::DTYPE_F32: return "f32";
    case v1::DTYPE_F16: return "f16";
    case v1::DTYPE_BF16: return "bf16";
    case v1::DTYPE_FP8_E4M3: return "fp8";
    default: return "unspecified";
  }
}

v1::Tensor encode(std::span<const float> values, const std::vector<uint32_t>& shape, v1::DType dtype) {
  require_wire_dtype(dtype);
  const size_t elements = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  if (elements != values.size()) {
    throw std::invalid_argument(std::to_string(values.size()) + " values for a shape of " + std::to_string(elements));
  }
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  std::string& data = *tensor.mutable_data();
  data.resize(elements * size_of(dtype));
  for (size_t i = 0; i < elements; ++i) {
    if (dtype == v1::DTYPE_F32) {
      std::memcpy(&data[4 * i], &values[i], 4);
    } else {
      const uint16_t bits = dtype == v1::DTYPE_F16 ? to_f16(values[i]) : to_bf16(values[i]);
      std::memcpy(&data[2 * i], &bits, 2);
    }
  }
  return tensor;
}

std::vector<float> decode(const v1::Tensor& tensor) {
  const v1::DType dtype = tensor.dtype();
  require_wire_dtype(dtype);
  const std::string& data = tensor.data();
  std::vector<float> values(data.size() / size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == v1::DTYPE_F32) {
      std::memcpy(&values[i], &data[4 * i], 4);
    } else {
      uint16_t bits = 0;
      std::memcpy(&bits, &data[2 * i], 2);
      values[i] = dtype == v1::DTYPE_F16 ? from_f16(bits) : from_bf16(bits);
    }
  }
  return values;
}

v1::Tensor slice(const v1::Tensor& tensor, uint32_t first, uint32_t count) {
  if (tensor.shape().empty() || uint64_t{first} + count > tensor.shape(0)) {
    throw std::out_of_range("a slice must lie within its tensor's first dimension");
  }
  const size_t stride = tensor.data().size() / std::max(tensor.shape(0), 1U);
  v1::Tensor part;
  part.set_dtype(tensor.dtype());
  *part.mutable_shape() = tensor.shape();
  part.set_shape(0, count);
  part.set_data(tensor.data().substr(first * stride, count * stride));
  return part;
}

}  // namespace attnd::client
