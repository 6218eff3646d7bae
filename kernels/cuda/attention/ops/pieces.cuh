// A merge's side of the partial results in scratch: waiting for them, reading them and erasing them.
#pragma once

#include <climits>

#include "attnd/kernels/cuda/attention/ops/fold.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// Who runs a merge item, and takes its queries in turn: each warp or, for the widest values, each consumer, whose warps
// then divide the columns. That keeps as many pieces in flight.
template <typename V>
struct Mergers {
  static constexpr uint32_t kWarpsAQuery = V::kSplitsColumns ? kWarps : 1;
  static constexpr uint32_t kColumns = V::kValueDim / kWarpsAQuery;

  uint32_t own;
  uint32_t count;
  uint32_t first_column;  // of this warp

  ATTND_DEVICE Mergers(const Task& task, Consumer consumer)
      : own((warp() + (task.owner == kBoth ? consumer.number * kWarps : 0)) / kWarpsAQuery),
        count((task.owner == kBoth ? kConsumers * kWarps : kWarps) / kWarpsAQuery),
        first_column(V::kSplitsColumns ? warp() * kColumns : 0) {}
};

// Up to kPieces partial results of one query, spread over a warp.
template <typename V, uint32_t kPieces>
class Pieces {
 public:
  using Sums = Vector<Mergers<V>::kColumns>;

  // Those from `first` on. Past the item's queries or pieces, they are empty.
  ATTND_DEVICE void select(const Context& context, const Task& task, uint32_t query, uint32_t first, uint32_t column) {
    const abi::Item& item = task.item;
    const uint32_t index = task.in_scratch<V>(context, item.partial) + first * item.stride + query;
    count_ = query < item.queries ? min(item.pieces - first, kPieces) : 0;
    denominator_ = {__float_as_uint(kEmptyDenominator.top), 0};
    stride_ = item.stride * (V::kValueDim / 4);
    first_sums_ = reinterpret_cast<const Quad*>(context.scratch.sums + size_t{index} * V::kValueDim + column) +
                  lane() % (V::kValueDim / 4);
    own_denominator_ = reinterpret_cast<const uint2*>(context.scratch.denominators + index + lane() * item.stride);
  }

  ATTND_DEVICE void load() {
    if (lane() < count_) denominator_ = load_relaxed_gpu(*own_denominator_);
#pragma unroll
    for (uint32_t p = 0; p < kPieces; ++p) {
#pragma unroll
      for (uint32_t quad = 0; quad < Sums::kQuads; ++quad) {
        if (p < count_) sums_[p].quads[quad] = load_relaxed_gpu(first_sums_[p * stride_ + quad * kLanes]);
      }
    }
  }

  // Whether this lane's part of what was loaded had all been written.
  ATTND_DEVICE bool are_written() const {
    uint32_t most[] = {denominator_.x, denominator_.y};
#pragma unroll
    for (const auto& piece : sums_) {
#pragma unroll
      for (const Quad& quad : piece.quads) {
        most[0] = __vimax3_u32(most[0], quad.x, quad.y);
        most[1] = __vimax3_u32(most[1], quad.z, quad.w);
      }
    }
    return max(most[0], most[1]) != kUnwritten;
  }

  ATTND_DEVICE void add_to(Denominator& total, Sums& sums) const {
    const Denominator own = {__uint_as_float(denominator_.x), __uint_as_float(denominator_.y)};
    const float top = fmaxf(total.top, warp_max(own.top));
    const float decay = fast_exp2(total.top - top);
    const float own_weight = fast_exp2(own.top - top);
    total = {top, total.sum * decay};
#pragma unroll
    for (float& x : sums.x) x *= decay;
#pragma unroll
    for (uint32_t p = 0; p < kPieces; ++p) {
      const float weight = from_lane(own_weight, p);
      const Sums piece = Sums::template decoded<DType::kF32>(sums_[p]);
      total.sum += from_lane(own.sum * own_weight, p);
#pragma unroll
      for (uint32_t i = 0; i < Sums::kSize; ++i) sums.x[i] += piece.x[i] * weight;
    }
  }

  // The same as a strict left fold, which takes longer. Lane p works out piece p's step.
  ATTND_DEVICE void fold_into(Denominator& total, Sums& sums) const {
    const Denominator own = {__uint_as_float(denominator_.x), __uint_as_float(denominator_.y)};
    float top = fmaxf(total.top, own.top);
#pragma unroll
    for (uint32_t distance = 1; distance < kPieces; distance *= 2)
      top = fmaxf(top, __shfl_up_sync(kAllLanes, top, distance));
    const float top_before = __shfl_up_sync(kAllLanes, top, 1);
    const FoldStep own_step = FoldStep::between(lane() == 0 ? total.top : top_before, own.top);
    total.top = from_lane(top, kPieces - 1);
#pragma unroll
    for (uint32_t p = 0; p < kPieces; ++p) {
      const FoldStep step = {from_lane(own_step.decay, p), from_lane(own_step.weight, p)};
      const Sums piece = Sums::template decoded<DType::kF32>(sums_[p]);
      total.sum = step(total.sum, from_lane(own.sum, p));
#pragma unroll
      for (uint32_t i = 0; i < Sums::kSize; ++i) sums.x[i] = step(sums.x[i], piece.x[i]);
    }
  }

 private:
  // With a negative float's other bits flipped, floats order as integers do, which one instruction reduces.
  static ATTND_DEVICE float warp_max(float value) {
    const auto flipped = [](int bits) { return bits < 0 ? bits ^ INT_MAX : bits; };
    return __int_as_float(flipped(__reduce_max_sync(kAllLanes, flipped(__float_as_int(value)))));
  }

  uint32_t count_;
  uint32_t stride_;
  const Quad* first_sums_;        // this lane's part of it
  const uint2* own_denominator_;  // lane p has piece p's
  uint2 denominator_;
  typename Sums::Stored sums_[kPieces];
};

// Those of this warp's queries.
template <typename V>
ATTND_DEVICE void erase_pieces(const Context& context, const Task& task, Mergers<V> mergers) {
  if (V::kSplitsColumns) Consumer::sync();  // all of its warps have read the denominators
  const abi::Item item = task.item;
  for (uint32_t query = mergers.own; query < item.queries; query += mergers.count) {
    const uint32_t index = task.in_scratch<V>(context, item.partial) + query;
    for (uint32_t p = lane(); p < item.pieces && mergers.first_column == 0; p += kLanes) {
      reinterpret_cast<uint2*>(context.scratch.denominators)[index + p * item.stride] = {kUnwritten, kUnwritten};
    }
    auto* sums = reinterpret_cast<Quad*>(context.scratch.sums + size_t{index} * V::kValueDim + mergers.first_column);
    for (uint32_t quad = lane(); quad < Mergers<V>::kColumns / 4; quad += kLanes) {
#pragma unroll 4
      for (uint32_t p = 0; p < item.pieces; ++p) {
        sums[p * item.stride * (V::kValueDim / 4) + quad] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
      }
    }
  }
}

}  // namespace attnd::cuda
