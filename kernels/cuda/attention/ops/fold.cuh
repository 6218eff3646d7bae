// The left fold over a query's pieces. An attend item and a merge both do it with these instructions, to get the same
// bits.
#pragma once

#include "attnd/kernels/cuda/attention/ops/softmax.cuh"

namespace attnd::cuda {

// Adds a piece to those before it. To add the first, or an empty one, changes nothing but the sign of a zero.
struct FoldStep {
  float decay;
  float weight;

  static ATTND_DEVICE FoldStep between(float old_top, float piece_top) {
    const float top = fmaxf(old_top, piece_top);
    return {fast_exp2(old_top - top), fast_exp2(piece_top - top)};
  }

  ATTND_DEVICE float operator()(float old_sum, float piece_sum) const {
    return __fmaf_rn(piece_sum, weight, __fmul_rn(old_sum, decay));
  }
};

// The last step of any way to a result. It drops the sign of a zero.
ATTND_DEVICE float normalised(float sum, float factor) { return __fmaf_rn(sum, factor, 0); }

// A thread's share of what an attend item has folded so far. There are no registers for it while a piece is computed,
// so it waits in scratch.
template <typename V>
class Fold {
 public:
  ATTND_DEVICE Fold(const Context& context, Consumer consumer)
      : words_(reinterpret_cast<float4*>(context.scratch.folds) +
               (blockIdx.x * kConsumers + consumer.number) * (kQuads + 1) * kWarpgroupThreads + thread_in_warpgroup()) {
  }

  // Starts to load as much as fits in the registers of a tile's scores. It is not called for an item's first piece.
  ATTND_DEVICE void fetch() {
    totals_ = __ldcg(at(kQuads));
    fetch_sums(0);
    is_empty_ = false;
  }

  // Adds a piece, whose results then become those of all pieces so far.
  ATTND_DEVICE void add(Denominator (&totals)[2], float (&sums)[V::kDim / 2]) {
    const Denominator old[] = {{totals_.x, totals_.y}, {totals_.z, totals_.w}};
    FoldStep steps[2];
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      steps[half] = FoldStep::between(old[half].top, totals[half].top);
      totals[half] = {fmaxf(old[half].top, totals[half].top), steps[half](old[half].sum, totals[half].sum)};
    }
    __stcg(at(kQuads), {totals[0].top, totals[0].sum, totals[1].top, totals[1].sum});
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) {
      if (i > 0 && i % kBatch == 0 && !is_empty_) fetch_sums(i);
      const float4 old = sums_[i % kBatch];
      float* own = sums + 4 * i;
      own[0] = steps[0](old.x, own[0]), own[1] = steps[0](old.y, own[1]);
      own[2] = steps[1](old.z, own[2]), own[3] = steps[1](old.w, own[3]);
      __stcg(at(i), {own[0], own[1], own[2], own[3]});
    }
  }

 private:
  static constexpr uint32_t kQuads = V::kDim / 8;
  static constexpr uint32_t kBatch = V::kDim == 256 ? 4 : 8;  // loads in flight
  static_assert(fold_floats(V::kDim) == kConsumers * kWarpgroupThreads * 4 * (kQuads + 1));

  ATTND_DEVICE float4* at(uint32_t quad) const { return words_ + quad * kWarpgroupThreads; }

  ATTND_DEVICE void fetch_sums(uint32_t first) {
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) sums_[i] = __ldcg(at(first + i));
  }

  float4* words_;
  bool is_empty_ = true;
  float4 totals_ = {kEmptyDenominator.top, 0, kEmptyDenominator.top, 0};
  float4 sums_[kBatch] = {};
};

}  // namespace attnd::cuda
