// The number formats of tensors and of the cache.
#pragma once

#include <cstdint>

namespace attnd {

// Numbered as in the wire contract.
enum class DType : uint8_t { kUnspecified = 0, kF32 = 1, kF16 = 2, kBF16 = 3, kFP8 = 4 };

constexpr uint32_t size_of(DType dtype) { return dtype == DType::kF32 ? 4 : dtype == DType::kFP8 ? 1 : 2; }

constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kF32: return "f32";
    case DType::kF16: return "f16";
    case DType::kBF16: return "bf16";
    case DType::kFP8: return "fp8";
    default: return "unspecified";
  }
}

}  // namespace attnd
