// Between floats and the contract's tensors. A dtype other than F32, F16 or BF16 throws std::invalid_argument.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "attnd/proto/attention.pb.h"

namespace attnd::client {

// Bytes an element, for every dtype.
size_t size_of(v1::DType dtype);
// "f32", "f16", "bf16" or "fp8".
const char* name_of(v1::DType dtype);

// Rounds to nearest even. Throws std::invalid_argument unless the values fill the shape.
v1::Tensor encode(std::span<const float> values, const std::vector<uint32_t>& shape, v1::DType dtype);
std::vector<float> decode(const v1::Tensor& tensor);

// `count` entries of the first dimension, from `first` on. Throws std::out_of_range if they are not all there.
v1::Tensor slice(const v1::Tensor& tensor, uint32_t first, uint32_t count);

}  // namespace attnd::client
