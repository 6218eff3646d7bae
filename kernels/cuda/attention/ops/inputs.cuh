// Reads vectors of a step's q, k or v: from the stage if the stagers bring them there, and otherwise from the tensor.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/attention/ops/vector.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

template <typename V>
class Inputs {
 public:
  static constexpr uint32_t kDim = V::kKeyDim;
  using Stored = typename Vector<kDim>::Stored;

  ATTND_DEVICE Inputs(const Context& context, const Task& task)
      : context_(context), step_(task.step), stage_(context.scratch.stages[task.slot<V>()]), tag_(task.command + 1) {}

  ATTND_DEVICE bool are_staged() const { return !V::kOnViews && step_.staged_tokens != 0; }

  // Where vector number `index` is.
  ATTND_DEVICE const void* q(uint32_t index) const { return find(&abi::Views::q, step_.q, stage_.q, abi::kKey, index); }
  ATTND_DEVICE const void* k(uint32_t index) const { return find(&abi::Views::k, step_.k, stage_.k, abi::kKey, index); }
  ATTND_DEVICE const void* v(uint32_t index) const {
    return find(&abi::Views::v, step_.v, stage_.v, abi::kValue, index);
  }

  // Both read all of theirs at once. Null ones are zeros, and the last kValues are of v.
  template <uint32_t kValues = 0, uint32_t kCount>
  ATTND_DEVICE void read(const void* const (&from)[kCount], Vector<kDim> (&vectors)[kCount]) const {
    with_format<V>(step_.input_dtype, [&]<DType kType>(Format<kType>) {
      Stored stored[kCount];
      if (are_staged()) {
        await_staged<kType, kValues>(from, stored);
      } else {
#pragma unroll
        for (uint32_t i = 0; i < kCount; ++i)
          stored[i].template load<kType>(from[i], from[i] != nullptr ? dims(i + kValues >= kCount) : 0);
      }
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) vectors[i] = Vector<kDim>::template decoded<kType>(stored[i]);
    });
  }

  template <DType kType, uint32_t kValues = 0, uint32_t kCount>
  ATTND_DEVICE void await_staged(const void* const (&from)[kCount], Stored (&stored)[kCount]) const {
    constexpr uint32_t kQuads = Vector<kDim>::kQuads;
    constexpr uint32_t kQuadWords = size_of(kType) / 2;
    Tagged words[kCount][kQuads][kQuadWords];
    const auto for_each_word = [&](auto visit) {
#pragma unroll
      for (uint32_t n = 0; n < kCount * kQuads * kQuadWords; ++n) {
        const uint32_t i = n / kQuadWords / kQuads;
        const uint32_t quad = n / kQuadWords % kQuads;
        visit(words[i][quad][n % kQuadWords], i, Vector<kDim>::dim(4 * quad), n % kQuadWords);
      }
    };

    for_each_word([&](Tagged& word, uint32_t i, uint32_t dim, uint32_t) {
      word = {0, from[i] != nullptr && dim < dims(i + kValues >= kCount) ? 0 : tag_};
    });
    for (bool are_there = false; !__all_sync(kAllLanes, are_there);) {
      for_each_word([&](Tagged& word, uint32_t i, uint32_t dim, uint32_t part) {
        if (word.tag != tag_) word = load_relaxed_gpu(static_cast<const Tagged*>(from[i])[dim / 4 * kQuadWords + part]);
      });
      are_there = true;
      for_each_word([&](Tagged& word, auto...) { are_there &= word.tag == tag_; });
    }

#pragma unroll
    for (uint32_t n = 0; n < kCount * kQuads; ++n) {
      const Tagged(&quad)[kQuadWords] = words[n / kQuads][n % kQuads];
      const uint64_t low = quad[0].bits;
      const uint64_t high = quad[kQuadWords - 1].bits;
      stored[n / kQuads].quads[n % kQuads] = make_uint4(low, low >> 32, high, high >> 32);
    }
  }

 private:
  ATTND_DEVICE uint32_t dims(bool of_value) const { return context_.layout.dim(of_value ? abi::kValue : abi::kKey); }

  ATTND_DEVICE const void* find(abi::TensorView abi::Views::*view, const void* tensor, const Tagged* staged,
                                abi::Side side, uint32_t index) const {
    if constexpr (V::kOnViews) return (with_views<V>(context_).views.*view).at(index);
    const auto* first = static_cast<const std::byte*>(are_staged() ? staged : tensor);
    return first + size_t{index} * (context_.layout.dim(side) * size_of(step_.input_dtype) *
                                    (are_staged() ? 2 : 1));  // with the tags
  }

  const Context& context_;
  const abi::StepArgs& step_;
  const Stage& stage_;
  uint64_t tag_;
};

}  // namespace attnd::cuda
