// The online softmax of a consumer's queries, in base 2, over scores that lie in wgmma's accumulators.
//
// A weight is 2^(score - top). A row's top rises only when a weight would grow too large, so most tiles need neither
// their highest scores nor a rescaling of what was summed before.
#pragma once

#include "attnd/kernels/cuda/attention/block/handoff.cuh"
#include "attnd/kernels/cuda/attention/ops/mask.cuh"
#include "attnd/kernels/cuda/ptx/wgmma.cuh"

namespace attnd::cuda {

constexpr float kLog2E = M_LOG2E;

ATTND_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

ATTND_DEVICE float fast_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// To about 1 part in 10^5. The tanh instruction has 11 bits, which at a cap of 50 would move a weight by 2%.
ATTND_DEVICE float precise_tanh(float x) {
  const float far = __fmaf_rn(-2, fast_inverse(1 + fast_exp2(2 * kLog2E * x)), 1);
  return fabsf(x) < 0.03F ? x * __fmaf_rn(x * x, -1.0F / 3, 1) : far;
}

// Its top is finite so that two empty denominators join without a NaN.
constexpr Denominator kEmptyDenominator = {-FLT_MAX, 0};

// Of a thread's two rows, the one that an accumulator belongs to.
constexpr uint32_t half_of(uint32_t accumulator) { return accumulator / 2 % 2; }

template <typename V>
class Softmax {
 public:
  static constexpr uint32_t kScores = V::kTileTokens / 2;  // a thread's share of a tile's
  using Scores = float[kScores];
  using Weights = uint32_t[kScores / 2];
  using Sums = float[V::kColumns / 2];

  ATTND_DEVICE Softmax(const Context& context, const Task& task, Consumer consumer)
      : task_(task), consumer_(consumer), mask_(context, task, Share<V>(task, consumer)) {
    restart();
    // A tree takes both halves, which keeps its mask out of the code that decode runs.
    const uint32_t rows = Share<V>(task, consumer).in_warp();
    halves_ = uniform(rows == 0 ? 0 : rows > 8 || task.item.is_tree() ? 2 : 1);
  }

  // `units` is what the queries in shared memory must be multiplied by.
  ATTND_DEVICE void scale_by(const float (&units)[2]) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      // Never 0, which would turn a mask's infinity into NaN.
      factor_[half] = fmaxf(fabsf(task_.step.scale) * units[half] * task_.step.k_scale * kLog2E, FLT_MIN);
    }
  }

  // Forgets the tiles so far.
  ATTND_DEVICE void restart() {
    const uint32_t rows = Share<V>(task_, consumer_).in_warp();
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      // An idle row's scores are 0. A high top makes its weights 0 too, which costs the tensor cores less power.
      denominator_[half] = accumulator_row(half) < rows ? kEmptyDenominator : Denominator{kExactTop, 0};
    }
    prepares_all_ = true;
  }

  ATTND_DEVICE bool is_edge(uint32_t start) const { return mask_.is_edge(start); }

  // Makes a tile's weights, in pairs, but leaves those of idle halves, which must be 0. Where it raises a row's top, it
  // rescales `sums`.
  ATTND_DEVICE void weigh(Scores& scores, uint32_t start, Weights& weights, Sums& sums) {
    if (halves_ == 2) {
      weigh_halves<2>(scores, start, weights, sums);
    } else if (halves_ == 1) {
      weigh_halves<1>(scores, start, weights, sums);
    }
  }

  // Gives what `weigh` has made to the consumer that has the other columns.
  ATTND_DEVICE void hand_over(const Weights& weights, Handoff<V>& handoff) const {
    const Denominator totals[] = {total(0), total(1)};
    handoff.wait_until_empty();
    if (halves_ != 0) {
#pragma unroll
      for (uint32_t i = 0; i < handoff.kQuads; ++i) {
        const uint32_t* own = weights + 4 * i;
        handoff.weights[i][thread_in_warpgroup()] = {own[0], own[1], own[2], own[3]};
      }
      if (lane() % 4 < 2)
        handoff.totals[thread_in_warpgroup() / 4 * 2 + lane() % 4] = lane() % 4 == 0 ? totals[0] : totals[1];
    }
    handoff.fill();
  }

  // For that consumer, in place of `weigh`.
  ATTND_DEVICE void take_over(const Handoff<V>& handoff, Weights& weights, Sums& sums) {
    handoff.wait_until_full();
    float decay[2] = {1, 1};
    if (halves_ != 0) {
#pragma unroll
      for (uint32_t i = 0; i < handoff.kQuads; ++i) {
        const uint4 quad = handoff.weights[i][thread_in_warpgroup()];
        weights[4 * i] = quad.x, weights[4 * i + 1] = quad.y, weights[4 * i + 2] = quad.z, weights[4 * i + 3] = quad.w;
      }
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const auto [top, sum] = handoff.totals[thread_in_warpgroup() / 4 * 2 + half];
        decay[half] = fast_exp2(denominator_[half].top - top);
        denominator_[half] = {top, lane() % 4 == 0 ? sum : 0};
      }
    }
    handoff.empty();
    rescale<2>(sums, decay);
  }

  // Until this call, each of a row's four lanes sums only its own columns.
  ATTND_DEVICE Denominator total(uint32_t half) const {
    float sum = denominator_[half].sum;
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return {denominator_[half].top, sum};
  }

 private:
  // A new top gives the row's highest score the weight 2^kHeadroom, or in f16 a long tail would round to nothing.
  static constexpr float kHeadroom = V::kOperand == DType::kF16 ? 9 : 0;
  // The top stays until a weight passes 2^kMostExponent, which has these bits.
  static constexpr float kMostExponent = 15;
  static constexpr uint32_t kMostWeight = V::kOperand == DType::kF16 ? 0x7800 : 0x4700;
  // A fused score * factor - top keeps the product's low bits, which `top` has lost. Beyond this they would matter.
  static constexpr float kExactTop = 1024;

  // Calls `visit` with the number of each of a thread's scores in its first kHalves rows.
  template <uint32_t kHalves, typename Visit>
  static ATTND_DEVICE void for_each_score(Visit visit) {
#pragma unroll
    for (uint32_t i = 0; i < kScores; ++i) {
      if (half_of(i) < kHalves) visit(i);
    }
  }

  // A row has the same bits whether or not its tile is prepared, so they do not depend on its neighbours.
  template <uint32_t kHalves>
  ATTND_DEVICE void weigh_halves(Scores& scores, uint32_t start, Weights& weights, Sums& sums) {
    float factor[] = {factor_[0], factor_[1]};
    float added[kHalves];
    const bool is_done = !prepares_all_ && !is_edge(start) &&
                         __all_sync(kAllLanes, exponentiate<kHalves>(scores, factor, weights, added));
    pin(added);  // or it would be summed later, from weights that fill the registers
    if (!is_done) {
      prepare<kHalves>(scores, start, factor, sums);
      exponentiate<kHalves>(scores, factor, weights, added);
    }
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) denominator_[half].sum += added[half];
  }

  // Returns whether this thread's weights are all below the most.
  template <uint32_t kHalves>
  ATTND_DEVICE bool exponentiate(const Scores& scores, const float (&factor)[2], Weights& weights,
                                 float (&added)[kHalves]) const {
    uint32_t most[2] = {};
#pragma unroll
    for (uint32_t i = 0; i < kScores; i += 2) {
      const uint32_t half = half_of(i);
      if (half >= kHalves) continue;
      const float even = fast_exp2(__fmaf_rn(scores[i], factor[half], -denominator_[half].top));
      const float odd = fast_exp2(__fmaf_rn(scores[i + 1], factor[half], -denominator_[half].top));
      added[half] = i < 4 ? even + odd : added[half] + (even + odd);
      weights[i / 2] = pack<V::kOperand>(even, odd);
      if (i / 4 % 2 == 1) most[half] = __vimax3_u16x2(most[half], weights[i / 2 - 2], weights[i / 2]);
    }
    return __vimax3_u16x2(most[0], most[1], (kMostWeight - 1) * 0x10001) == (kMostWeight - 1) * 0x10001;
  }

  // Caps and masks the scores, and raises the tops that are too low for them.
  template <uint32_t kHalves>
  ATTND_DEVICE void prepare(Scores& scores, uint32_t start, float (&factor)[2], Sums& sums) {
    // A row that is passed over is multiplied by 1.
    const auto apply_factor = [&](bool to_first, bool to_second) {
      const float applied[] = {to_first ? factor[0] : 1, to_second ? factor[1] : 1};
      for_each_score<kHalves>([&](uint32_t i) { scores[i] = __fmul_rn(scores[i], applied[half_of(i)]); });
      if (to_first) factor[0] = 1;
      if (to_second) factor[1] = 1;
    };
    prepares_all_ = uniform(task_.step.softcap != 0);
    if (prepares_all_) {
      apply_factor(true, true);
      cap<kHalves>(scores);
    }
    if (is_edge(start)) mask<kHalves>(scores, start);

    float decay[2] = {1, 1};
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      const float highest = __fmul_rn(row_max(scores, half), factor[half]);
      const auto [top, sum] = denominator_[half];
      const float raised = highest - top > kMostExponent ? __fadd_ru(highest, -kHeadroom) : top;
      decay[half] = fast_exp2(top - raised);
      denominator_[half] = {raised, __fmul_rn(sum, decay[half])};
    }
    rescale<kHalves>(sums, decay);

    const bool is_huge[] = {fabsf(denominator_[0].top) > kExactTop, fabsf(denominator_[1].top) > kExactTop};
    if (__any_sync(kAllLanes, is_huge[0] || is_huge[1])) {
      apply_factor(is_huge[0], is_huge[1]);
      prepares_all_ = true;
    }
  }

  template <uint32_t kHalves>
  static ATTND_DEVICE void rescale(Sums& sums, const float (&decay)[2]) {
    if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (uint32_t i = 0; i < V::kColumns / 2; ++i) {
      if (half_of(i) < kHalves) sums[i] *= decay[half_of(i)];
    }
  }

  template <uint32_t kHalves>
  ATTND_DEVICE void cap(Scores& scores) const {
    // Clamped so that its inverse is normal.
    const float limit = fminf(fmaxf(task_.step.softcap * kLog2E, 0x1p-125F), 0x1p125F);
    const float inverse = fast_inverse(limit);
    for_each_score<kHalves>([&](uint32_t i) { scores[i] = limit * precise_tanh(scores[i] * inverse); });
  }

  template <uint32_t kHalves>
  ATTND_DEVICE void mask(Scores& scores, uint32_t start) const {
    const Share<V> share(task_, consumer_);
    if (kHalves == 2 && uniform(task_.item.is_tree())) [[unlikely]] {
      mask_tree(scores, start);
      return;
    }
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      const auto [begin, count] = mask_.run_seen(share.query_at(accumulator_row(half)));
      const uint32_t first = start + lane() % 4 * 2 - begin;  // wraps, for a column before `begin`
#pragma unroll
      for (uint32_t i = 2 * half; i < kScores; i += 4) {
        if (first + i / 4 * 8 >= count) scores[i] = -INFINITY;
        if (first + i / 4 * 8 + 1 >= count) scores[i + 1] = -INFINITY;
      }
    }
  }

  ATTND_DEVICE void mask_tree(Scores& scores, uint32_t start) const {
    const Share<V> share(task_, consumer_);
    uint32_t seen[2] = {};
#pragma unroll 1
    for (uint32_t half = 2; half-- > 0;)  // a loop, for the registers' sake
      seen[1] = std::exchange(seen[0], mask_.tree_columns_seen(share.query_at(accumulator_row(half)), start));
    for_each_score<2>([&](uint32_t i) {
      if ((seen[half_of(i)] >> (i / 4 * 2 + i % 2) & 1) == 0) scores[i] = -INFINITY;
    });
  }

  static ATTND_DEVICE float row_max(const Scores& scores, uint32_t half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
#pragma unroll
    for (uint32_t i = 2 * half + 4; i < kScores; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    float most = fmaxf(even, odd);
    most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 1));
    return fmaxf(most, __shfl_xor_sync(kAllLanes, most, 2));
  }

  const Task& task_;
  Consumer consumer_;
  Mask<V> mask_;
  // By row.
  Denominator denominator_[2];
  float factor_[2];    // from q . k, as the tensor cores have it, to a base-2 score
  bool prepares_all_;  // while there is a soft cap, or a top is huge, as it is at first
  uint32_t halves_;    // of the warp's rows that are not all idle: in decode, one in the first warp
};

}  // namespace attnd::cuda
