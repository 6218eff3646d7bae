// The rotary embedding of a row's queries and keys.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/attention/ops/vector.cuh"

namespace attnd::cuda {

// Dimension `dim` of a vector, whichever lane has it.
template <uint32_t kDim>
ATTND_DEVICE float element(const Vector<kDim>& vector, uint32_t dim) {
  float value = 0;
#pragma unroll
  for (uint32_t i = 0; i < vector.kSize; ++i) {
    const float offered = from_lane(vector.x[i], dim / 4 % kLanes);
    if (i == dim / (4 * kLanes) * 4 + dim % 4) value = offered;
  }
  return value;
}

// `offset` is from the item's rope_position.
template <typename V, uint32_t kDim = V::kKeyDim>
ATTND_DEVICE Vector<kDim> rotated(const Context& context, const Task& task, uint32_t offset,
                                  const Vector<kDim>& vector) {
  const abi::StepArgs& step = task.step;
  const uint32_t pairs = step.rope_pairs;
  // In F32, the angle at position 1,000,000 would be out by up to 0.03 radians.
  const double turns_at_1 = (static_cast<double>(task.item.rope_position) + offset) * (0.5 * M_1_PI);

  const uint32_t first = V::kLatent ? context.layout.first_rotated() : 0;

  Vector<kDim> result;
#pragma unroll
  for (uint32_t i = 0; i < vector.kSize; ++i) {
    const uint32_t dim = vector.dim(i) - first;  // wraps, before the first
    const bool turns = dim < 2 * pairs;
    const bool is_second = step.rope_interleaved ? dim % 2 == 1 : dim >= pairs;
    const uint32_t pair = step.rope_interleaved ? dim / 2 : is_second ? dim - pairs : dim;
    const uint32_t distance = step.rope_interleaved ? 1 : pairs;
    const float own = vector.x[i];
    const float other = element(vector, first + (is_second ? dim - distance : dim + distance));

    const double angle = turns_at_1 * (turns ? task.constant(context, pair) : 0);
    float sine;
    float cosine;
    sincospif(2 * static_cast<float>(angle - rint(angle)), &sine, &cosine);
    // Spelt out, so that no two copies of this code contract it differently.
    const float sum = __fmaf_rn(own, cosine, __fmul_rn(other, is_second ? sine : -sine));
    result.x[i] = turns ? without_overflow(__fmul_rn(sum, step.rope_magnitude), isfinite(own) && isfinite(other)) : own;
  }
  return result;
}

// Rotates each of `vectors` by its offset. It is a loop over one copy of the code above, which is long.
template <typename V, uint32_t kCount, uint32_t kDim, typename OffsetOf>
ATTND_DEVICE void rotate_all(const Context& context, const Task& task, Vector<kDim>* vectors, OffsetOf offset_of) {
#pragma unroll 1
  for (uint32_t turn = 0; turn < kCount; ++turn) {
    const Vector<kDim> first = rotated<V>(context, task, offset_of(turn), vectors[0]);
#pragma unroll
    for (uint32_t i = 1; i < kCount; ++i) vectors[i - 1] = vectors[i];
    vectors[kCount - 1] = first;
  }
}

}  // namespace attnd::cuda
