// When q is in host memory and several blocks need it, one loads it and the others copy its query tile, through
// scratch.
//
// Every word of the copy has a tag. A flag behind it would need a fence, and with K and V streaming a fence takes 4 µs.
#pragma once

#include "attnd/kernels/cuda/ops/queries.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// Each warp stages or fetches its own rows. `units` are as QueryLoader::load leaves them.
template <typename V>
class QueryStage {
 public:
  ATTND_DEVICE QueryStage(const Launch& launch, const Task& task, Share share, std::byte* tile)
      : rows_(share.in_warp()), tag_((task.command + 1) << kExponentBits), tile_(warp_rows<V>(tile)) {
    const uint32_t first = task.slot() * launch.geometry.staged_queries() + task.item.staged_q + share.query_at(0);
    staged_ = launch.scratch.staged_quads + size_t{first} * kRowQuads;
  }

  ATTND_DEVICE void put(const float (&units)[2]) const {
    for (uint32_t row = 0; row < rows_; ++row) {
      const float unit = from_lane(row < 8 ? units[0] : units[1], row % 8 * 4);
      const uint64_t tag = tag_ | __float_as_uint(unit) >> kFractionBits;
      for (uint32_t quad = lane(); quad < kRowQuads; quad += kLanes) {
        store_relaxed_gpu(staged_[row * kRowQuads + quad], {in_tile(row, quad), tag});
      }
    }
  }

  // Waits for them to be there. Idle rows become zeros.
  ATTND_DEVICE void get(float (&units)[2]) const {
    units[0] = units[1] = 1;
    for (uint32_t row = rows_; row < kWarpQueries; ++row) {
      for (uint32_t quad = lane(); quad < kRowQuads; quad += kLanes) in_tile(row, quad) = 0;
    }
    for (uint32_t first = 0; first < rows_; first += kBatch) {
      while (!try_get(first, units)) {
      }
    }
    show_shared_to_async_proxy();
  }

 private:
  static constexpr uint32_t kRowQuads = V::kDim / 4;
  static constexpr uint32_t kLaneQuads = Vector<V::kDim>::kQuads;
  static constexpr uint32_t kBatch = 8;  // rows in flight
  // A unit is a power of two, so its exponent can ride in the tag.
  static constexpr uint32_t kExponentBits = 8;
  static constexpr uint32_t kFractionBits = 23;

  ATTND_DEVICE uint64_t& in_tile(uint32_t row, uint32_t quad) const {
    const uint32_t offset = abi::swizzled_offset(row, quad * sizeof(uint64_t), V::kOperandVectorBytes);
    return *reinterpret_cast<uint64_t*>(tile_ + offset);
  }

  ATTND_DEVICE bool try_get(uint32_t first, float (&units)[2]) const {
    const auto for_each_word = [&](auto visit) {
#pragma unroll
      for (uint32_t i = 0; i < kBatch * kLaneQuads; ++i) {
        const uint32_t row = first + i / kLaneQuads;
        if (row < rows_) visit(i, row, (i % kLaneQuads * kLanes + lane()) % kRowQuads);
      }
    };
    Tagged words[kBatch * kLaneQuads] = {};
    for_each_word(
        [&](uint32_t i, uint32_t row, uint32_t quad) { words[i] = load_relaxed_gpu(staged_[row * kRowQuads + quad]); });

    bool arrived = true;
    for_each_word([&](uint32_t i, uint32_t row, uint32_t quad) {
      arrived &= (words[i].tag ^ tag_) >> kExponentBits == 0;
      if (lane() < kRowQuads) in_tile(row, quad) = words[i].bits;
      const float unit = __uint_as_float(words[i].tag % (1 << kExponentBits) << kFractionBits);
      if (row == accumulator_row(0)) units[0] = unit;
      if (row == accumulator_row(1)) units[1] = unit;
    });
    return __all_sync(kAllLanes, arrived);
  }

  uint32_t rows_;
  uint64_t tag_;
  std::byte* tile_;
  Tagged* staged_;
};

template <typename V>
ATTND_DEVICE void load_queries(const Launch& launch, const Task& task, Team team, std::byte* tile, float (&units)[2]) {
  const Share share(task, team);
  const bool is_staged = task.step.q_on_host && task.item.staged_q != abi::kNone;
  if (is_staged && !task.item.stages_q) return QueryStage<V>(launch, task, share, tile).get(units);
  QueryLoader<V>(launch, task, share, tile).load(units);
  __syncwarp();
  if (is_staged) QueryStage<V>(launch, task, share, tile).put(units);
}

}  // namespace attnd::cuda
