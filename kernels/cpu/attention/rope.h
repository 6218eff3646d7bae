// The rotary embedding of a row's queries and keys.
#pragma once

#include <array>
#include <cmath>

#include "attnd/kernels/cpu/attention/formats.h"
#include "attnd/kernels/cpu/attention/task.h"

namespace attnd::cpu {

class Rope {
 public:
  explicit Rope(const Task& task) : task_(task) {}

  // `offset` is from the item's rope_position. Calls with the same one in a run share their sines.
  void rotate(uint32_t offset, std::span<float> vector) {
    if (offset != offset_) turn_to(offset);
    vector = vector.subspan(task_.layout.first_rotated());
    const size_t pairs = task_.step.rope_pairs;
    const bool interleaved = task_.step.rope_interleaved;
    for (size_t i = 0; i < pairs; ++i) {
      float& first = vector[interleaved ? 2 * i : i];
      float& second = vector[interleaved ? 2 * i + 1 : i + pairs];
      const double x = first;
      const double y = second;
      first = saturate(x * cosines_[i] - y * sines_[i]);
      second = saturate(x * sines_[i] + y * cosines_[i]);
    }
  }

 private:
  void turn_to(uint32_t offset) {
    offset_ = offset;
    // In F32, the angle at position 1,000,000 would be out by up to 0.03 radians.
    const double position = static_cast<double>(task_.item.rope_position) + offset;
    for (size_t i = 0; i < task_.step.rope_pairs; ++i) {
      const double angle = position * task_.frequencies()[i];
      cosines_[i] = std::cos(angle) * task_.step.rope_magnitude;
      sines_[i] = std::sin(angle) * task_.step.rope_magnitude;
    }
  }

  const Task& task_;
  int64_t offset_ = -1;
  std::array<double, abi::kLatentDim / 2> cosines_{};
  std::array<double, abi::kLatentDim / 2> sines_{};
};

}  // namespace attnd::cpu
