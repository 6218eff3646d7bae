// A merge's side of the partial results in scratch: waiting for them, reading them and erasing them.
#pragma once

#include <climits>

#include "attnd/kernels/cuda/attention/ops/softmax.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// The warps that run a merge item, and take its queries in turn.
struct Mergers {
  uint32_t own;
  uint32_t count;

  ATTND_DEVICE Mergers(const Task& task, Consumer consumer)
      : own(warp() + (task.owner == kBoth ? consumer.number * kWarps : 0)),
        count(task.owner == kBoth ? kConsumers * kWarps : kWarps) {}
};

// Up to kPieces partial results of one query, spread over a warp.
template <typename V, uint32_t kPieces>
class Pieces {
 public:
  using Mean = Vector<V::kDim>;

  // Those from `first` on. Past the item's queries or pieces, they are empty.
  ATTND_DEVICE void select(const Context& context, const Task& task, uint32_t query, uint32_t first) {
    const abi::Item& item = task.item;
    const uint32_t index = task.in_scratch<V>(context, item.partial) + first * item.stride + query;
    count_ = query < item.queries ? min(item.pieces - first, kPieces) : 0;
    denominator_ = {__float_as_uint(kEmptyDenominator.top), 0};
    stride_ = item.stride * (V::kDim / 4);
    first_mean_ =
        reinterpret_cast<const Quad*>(context.scratch.means + size_t{index} * V::kDim) + lane() % (V::kDim / 4);
    own_denominator_ = reinterpret_cast<const uint2*>(context.scratch.denominators + index + lane() * item.stride);
  }

  ATTND_DEVICE void load() {
    if (lane() < count_) denominator_ = load_relaxed_gpu(*own_denominator_);
#pragma unroll
    for (uint32_t p = 0; p < kPieces; ++p) {
#pragma unroll
      for (uint32_t quad = 0; quad < Mean::kQuads; ++quad) {
        if (p < count_) means_[p].quads[quad] = load_relaxed_gpu(first_mean_[p * stride_ + quad * kLanes]);
      }
    }
  }

  // Whether this lane's part of what was loaded had all been written.
  ATTND_DEVICE bool are_written() const {
    uint32_t most[] = {denominator_.x, denominator_.y};
#pragma unroll
    for (const auto& mean : means_) {
#pragma unroll
      for (const Quad& quad : mean.quads) {
        most[0] = __vimax3_u32(most[0], quad.x, quad.y);
        most[1] = __vimax3_u32(most[1], quad.z, quad.w);
      }
    }
    return max(most[0], most[1]) != kUnwritten;
  }

  ATTND_DEVICE void add_to(Denominator& total, Mean& sum) const {
    const Denominator own = {__uint_as_float(denominator_.x), __uint_as_float(denominator_.y)};
    const float top = fmaxf(total.top, warp_max(own.top));
    const float decay = fast_exp2(total.top - top);
    const float own_weight = own.sum * fast_exp2(own.top - top);
    total = {top, __fmul_rn(total.sum, decay)};
#pragma unroll
    for (float& x : sum.x) x = __fmul_rn(x, decay);
#pragma unroll
    for (uint32_t p = 0; p < kPieces; ++p) {
      const float weight = from_lane(own_weight, p);
      const Mean mean = Mean::template decoded<DType::kF32>(means_[p]);
      total.sum += weight;
#pragma unroll
      for (uint32_t i = 0; i < Mean::kSize; ++i) sum.x[i] = __fmaf_rn(mean.x[i], weight, sum.x[i]);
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
  const Quad* first_mean_;        // this lane's part of it
  const uint2* own_denominator_;  // lane p has piece p's
  uint2 denominator_;
  typename Mean::Stored means_[kPieces];
};

// Those of this warp's queries.
template <typename V>
ATTND_DEVICE void erase_pieces(const Context& context, const Task& task, Mergers mergers) {
  const abi::Item item = task.item;
  for (uint32_t query = mergers.own; query < item.queries; query += mergers.count) {
    const uint32_t index = task.in_scratch<V>(context, item.partial) + query;
    for (uint32_t p = lane(); p < item.pieces; p += kLanes) {
      reinterpret_cast<uint2*>(context.scratch.denominators)[index + p * item.stride] = {kUnwritten, kUnwritten};
    }
    auto* mean = reinterpret_cast<Quad*>(context.scratch.means + size_t{index} * V::kDim);
    for (uint32_t quad = lane(); quad < V::kDim / 4; quad += kLanes) {
#pragma unroll 4
      for (uint32_t p = 0; p < item.pieces; ++p) {
        mean[p * item.stride * (V::kDim / 4) + quad] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
      }
    }
  }
}

}  // namespace attnd::cuda
