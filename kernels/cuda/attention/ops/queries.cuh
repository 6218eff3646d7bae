// A consumer's share of an attend item's queries, and how they get into shared memory.
#pragma once

#include "attnd/kernels/abi/query.h"
#include "attnd/kernels/cuda/attention/block/consumer_sync.cuh"
#include "attnd/kernels/cuda/attention/ops/inputs.cuh"
#include "attnd/kernels/cuda/attention/ops/rope.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

constexpr uint32_t kWarpQueries = abi::kNarrowQueries / kWarps;

using abi::Query;

ATTND_DEVICE Query locate(const Context& context, const Task& task, uint32_t query_of_item) {
  return abi::locate(task.item, query_of_item, task.step.group, context.layout.kv_heads, task.words(context));
}

// The consumer has the item's queries [first, first + count), one a row of its products. The other rows are idle.
template <typename V>
struct Share {
  uint32_t first;
  uint32_t count;

  ATTND_DEVICE Share(const Task& task, Consumer consumer)
      : first(!V::kSplitsColumns && task.owner == kBoth ? consumer.number * abi::kNarrowQueries : 0),
        count(min(task.item.queries - first, abi::kNarrowQueries)) {}

  // How many of this warp's rows are not idle.
  ATTND_DEVICE uint32_t in_warp() const { return min(count - min(count, warp() * kWarpQueries), kWarpQueries); }
  // The item's query at one of this warp's rows. An idle row gives the last.
  ATTND_DEVICE uint32_t query_at(uint32_t row) const { return first + min(warp() * kWarpQueries + row, count - 1); }
};

// Of the values, of which the consumer has V::kColumns.
template <typename V>
ATTND_DEVICE uint32_t first_column(Consumer consumer) {
  return V::kSplitsColumns ? consumer.number * V::kColumns : 0;
}

// The row of its warp that a thread's accumulators hold, of the two.
ATTND_DEVICE uint32_t accumulator_row(uint32_t half) { return lane() / 4 + 8 * half; }

// Where this warp's rows start in a query tile.
template <typename V>
ATTND_DEVICE std::byte* warp_rows(std::byte* tile) {
  return tile + warp() * kWarpQueries * V::kOperandVectorBytes;
}

// Each warp loads its own rows of the consumer's tile.
template <typename V>
class QueryLoader {
 public:
  ATTND_DEVICE QueryLoader(const Context& context, const Task& task, Share<V> share, std::byte* tile)
      : context_(context), task_(task), inputs_(context, task), rows_(share.in_warp()), tile_(warp_rows<V>(tile)) {
    const Query query = locate(context, task, share.query_at(lane() % kWarpQueries));
    rope_offset_ = query.rope_offset;
    source_ = inputs_.q(query.index);
  }

  // Sets `units` to what the tile's values must be multiplied by to give sign(scale) * q, for the thread's two rows.
  ATTND_DEVICE void load(float (&units)[2]) const {
    const abi::StepArgs& step = task_.step;
    units[0] = units[1] = 1;
    const bool is_verbatim = step.input_dtype == V::kOperand && step.rope_pairs == 0 && step.scale > 0 &&
                             context_.layout.head_dim * size_of(V::kOperand) % kChunkBytes == 0;
    copy_rows(is_verbatim && !inputs_.are_staged() ? rows_ : 0);
    __syncwarp();
    if (!is_verbatim) {
      convert_rows(units);
    } else if (inputs_.are_staged()) {
      unstage_rows();
    }
    wait_for_chunks();
    show_shared_to_async_proxy();
  }

 private:
  using Stored = typename Vector<V::kKeyDim>::Stored;
  static constexpr uint32_t kBatch = V::kKeyDim > 256 ? 2 : 4;  // rows in flight

  ATTND_DEVICE const std::byte* source_of(uint32_t row) const {
    return static_cast<const std::byte*>(from_lane(source_, row));
  }

  template <uint32_t kCount>
  ATTND_DEVICE void find_rows(uint32_t first, const void* (&from)[kCount]) const {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const void* source = source_of(first + i);
      from[i] = first + i < rows_ ? source : nullptr;
    }
  }

  ATTND_DEVICE void unstage_rows() const {
    constexpr uint32_t kRows = 2 * kBatch;
    for (uint32_t first = 0; first < rows_; first += kRows) {
      const void* from[kRows];
      find_rows(first, from);
      Stored rows[kRows];
      inputs_.template await_staged<V::kOperand>(from, rows);
#pragma unroll
      for (uint32_t i = 0; i < kRows; ++i) put(first + i, rows[i]);
    }
  }

  // The other rows, and the padding, become zeros.
  ATTND_DEVICE void copy_rows(uint32_t rows) const {
    constexpr uint32_t kChunks = lanes_for(V::kOperandVectorBytes);
    const uint32_t own_byte = lane() % kChunks * kChunkBytes;
#pragma unroll
    for (uint32_t first = 0; first < kWarpQueries; first += kLanes / kChunks) {
      const uint32_t row = first + lane() / kChunks;
      const std::byte* from = source_of(row);
#pragma unroll
      for (uint32_t turn = 0; turn < V::kOperandVectorBytes; turn += kChunks * kChunkBytes) {
        const uint32_t byte = turn + own_byte;
        std::byte* to = tile_ + abi::swizzled_offset(row, byte, V::kOperandVectorBytes);
        if (row < rows && byte < context_.layout.head_dim * size_of(V::kOperand)) {
          copy_chunk(to, from + byte, true);
        } else {
          *reinterpret_cast<uint4*>(to) = {};
        }
      }
    }
  }

  ATTND_DEVICE void convert_rows(float (&units)[2]) const {
    const abi::StepArgs& step = task_.step;
    const float sign = step.scale == 0 ? 0 : copysignf(1, step.scale);
    for (uint32_t first = 0; first < rows_; first += kBatch) {
      const void* from[kBatch];
      find_rows(first, from);
      Vector<V::kKeyDim> rows[kBatch];
      inputs_.read(from, rows);
      if (!V::kOnViews && step.rope_pairs != 0) {
        rotate_all<V, kBatch>(context_, task_, rows, [&](uint32_t i) { return from_lane(rope_offset_, first + i); });
      }

#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) {
        const int exponent = V::kOperand == DType::kF16 ? excess_exponent(rows[i]) : 0;
#pragma unroll
        for (float& x : rows[i].x) x *= sign * power_of_two(-exponent);
        if (first + i == accumulator_row(0)) units[0] = power_of_two(exponent);
        if (first + i == accumulator_row(1)) units[1] = power_of_two(exponent);
        put(first + i, rows[i].template encoded<V::kOperand>());
      }
    }
  }

  // The power of two that, divided out, brings a vector's largest element to the top of f16's range.
  static ATTND_DEVICE int excess_exponent(const Vector<V::kKeyDim>& vector) {
    float largest = 0;
#pragma unroll
    for (const float x : vector.x) largest = fmaxf(largest, fabsf(x));
    const int exponent = static_cast<int>(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23) - 127;
    return max(exponent - 14, -126);
  }

  static ATTND_DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

  ATTND_DEVICE void put(uint32_t row, const Stored& stored) const {
#pragma unroll
    for (uint32_t quad = 0; quad < Vector<V::kKeyDim>::kQuads; ++quad) {
      const uint32_t byte = Vector<V::kKeyDim>::dim(4 * quad) * size_of(V::kOperand);
      if (byte >= V::kOperandVectorBytes) break;
      store_quad<V::kOperand>(tile_ + abi::swizzled_offset(row, byte, V::kOperandVectorBytes), stored.quads[quad]);
    }
  }

  const Context& context_;
  const Task& task_;
  Inputs<V> inputs_;
  uint32_t rows_;
  std::byte* tile_;
  // Lane i has these for row i.
  uint32_t rope_offset_;
  const void* source_;
};

}  // namespace attnd::cuda
