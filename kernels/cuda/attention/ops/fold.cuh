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

// A thread's share of what an attend item has folded so far. There are no registers for its sums while a piece is
// computed, so they wait in a borrowed slot, or else in scratch.
template <typename V>
class Fold {
 public:
  ATTND_DEVICE Fold(const Context& context, Consumer consumer) : context_(context), consumer_(consumer) {}

  ATTND_DEVICE void move_to(std::byte* slot) { slot_ = shared_address(slot); }

  ATTND_DEVICE void start_with(const Denominator (&totals)[2], const float (&sums)[V::kColumns / 2]) {
    keep(totals);
    float4* quads = own_quads();
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) quads[i * kWarpgroupThreads] = quad_at(sums + 4 * i);
  }

  // Adds a later piece, whose results then become those of all pieces so far.
  ATTND_DEVICE void add(Denominator (&totals)[2], float (&sums)[V::kColumns / 2]) {
    FoldStep steps[2];
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t first = lane() / 4 * 4 + 2 * half;
      const Denominator old = {from_lane(total_, first), from_lane(total_, first + 1)};
      steps[half] = FoldStep::between(old.top, totals[half].top);
      totals[half] = {fmaxf(old.top, totals[half].top), steps[half](old.sum, totals[half].sum)};
    }
    keep(totals);
    float4* quads = own_quads();
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) {
      const float4 old = quads[i * kWarpgroupThreads];
      float* own = sums + 4 * i;
      own[0] = steps[0](old.x, own[0]), own[1] = steps[0](old.y, own[1]);
      own[2] = steps[1](old.z, own[2]), own[3] = steps[1](old.w, own[3]);
      quads[i * kWarpgroupThreads] = quad_at(own);
      if (V::kColumns == abi::kMostPlainDim && i % 8 == 7) __syncwarp();  // or ptxas has more loads in flight than fit
    }
  }

 private:
  static constexpr uint32_t kQuads = V::kColumns / 8;
  static constexpr uint32_t kFloats = kWarpgroupThreads * 4 * kQuads;
  static_assert(fold_floats(V::kValueDim) == kConsumers * kFloats);
  static_assert(!V::kLendsSlots || kFloats * sizeof(float) == V::kTileTokens * V::kOperandVectorBytes);

  static ATTND_DEVICE float4 quad_at(const float* x) { return {x[0], x[1], x[2], x[3]}; }

  ATTND_DEVICE float4* own_quads() const {
    void* scratch = context_.scratch.folds + (blockIdx.x * kConsumers + consumer_.number) * kFloats;
    return static_cast<float4*>(slot_ != 0 ? __cvta_shared_to_generic(slot_) : scratch) + thread_in_warpgroup();
  }

  ATTND_DEVICE void keep(const Denominator (&totals)[2]) {
    const Denominator own = lane() % 4 < 2 ? totals[0] : totals[1];
    total_ = lane() % 2 == 0 ? own.top : own.sum;
  }

  const Context& context_;
  Consumer consumer_;
  uint32_t slot_ = 0;
  float total_ = 0;  // each of a row's four lanes has one word of the two denominators
};

}  // namespace attnd::cuda
