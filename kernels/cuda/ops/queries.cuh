// A consumer's share of an attend item's queries, and how they get into shared memory.
#pragma once

#include "attnd/kernels/cuda/block/team.cuh"
#include "attnd/kernels/cuda/ops/rope.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

constexpr uint32_t kWarpQueries = abi::kNarrowQueries / kWarps;

struct Query {
  uint32_t token;  // of the row
  uint32_t head;   // query head
  uint32_t index;  // in q, out and lse, which are [token][query head]
};

ATTND_DEVICE Query locate(const Launch& launch, const Task& task, uint32_t query_of_item) {
  const uint32_t group = task.step.group;
  const uint32_t query = task.item.first_query + query_of_item;
  const uint32_t token = query / group;
  const uint32_t head = task.item.head * group + (query - token * group);
  return {token, head, (task.item.token + token) * launch.layout.kv_heads * group + head};
}

// The consumer has the item's queries [first, first + count), one a row of its products. The other rows are idle.
struct Share {
  uint32_t first;
  uint32_t count;

  ATTND_DEVICE Share(const Task& task, Team team)
      : first(task.owner == kBoth ? team.number * abi::kNarrowQueries : 0),
        count(min(task.item.queries - first, abi::kNarrowQueries)) {}

  // How many of this warp's rows are not idle.
  ATTND_DEVICE uint32_t in_warp() const { return min(count - min(count, warp() * kWarpQueries), kWarpQueries); }
  // The item's query at one of this warp's rows. An idle row gives the last.
  ATTND_DEVICE uint32_t query_at(uint32_t row) const { return first + min(warp() * kWarpQueries + row, count - 1); }
};

// The row of its warp that a thread's accumulators hold, of the two.
ATTND_DEVICE uint32_t accumulator_row(uint32_t half) { return lane() / 4 + 8 * half; }

// Tells other blocks that what the consumer has written to scratch from `partial` on is there.
ATTND_DEVICE void raise_flag(const Launch& launch, const Task& task, Team team, uint32_t partial) {
  team.sync();
  if (thread_in_warpgroup() != 0) return;
  store_release_gpu(launch.scratch.flags[task.in_scratch(launch, partial)], task.command + 1);
}

ATTND_DEVICE void await_flag(const Launch& launch, const Task& task, uint32_t partial) {
  const uint64_t& flag = launch.scratch.flags[task.in_scratch(launch, partial)];
  while (load_acquire_gpu(flag) != task.command + 1) {
  }
}

// Each warp loads its own rows of the consumer's tile.
template <typename V>
class QueryLoader {
 public:
  ATTND_DEVICE QueryLoader(const Launch& launch, const Task& task, Share share, std::byte* tile)
      : launch_(launch),
        task_(task),
        rows_(share.in_warp()),
        tile_(tile + warp() * kWarpQueries * V::kOperandVectorBytes) {
    const Query query = locate(launch, task, share.query_at(lane() % kWarpQueries));
    token_ = query.token;
    source_ = static_cast<const std::byte*>(task.step.q) +
              size_t{query.index} * (launch.layout.head_dim * size_of(task.step.input_dtype));
  }

  // Reads q from scratch instead, where one of the blocks that need it puts it.
  ATTND_DEVICE void use_staged(Team team, Share share) {
    const abi::Item& item = task_.item;
    const uint32_t head_dim = launch_.layout.head_dim;
    const uint32_t partial = task_.in_scratch(launch_, item.staged_q + share.query_at(lane() % kWarpQueries));
    auto* staged = reinterpret_cast<std::byte*>(launch_.scratch.means + size_t{partial} * head_dim);
    if (item.stages_q) {
      copy_to(staged);
      raise_flag(launch_, task_, team, item.staged_q + share.first);
    } else if (rows_ != 0) {
      await_flag(launch_, task_, item.staged_q + share.first);
    }
    __syncwarp();
    source_ = staged;
  }

  // Sets `units` to what the tile's values must be multiplied by to give sign(scale) * q, for the thread's two rows.
  ATTND_DEVICE void load(float (&units)[2]) const {
    const abi::StepArgs& step = task_.step;
    units[0] = units[1] = 1;
    const bool is_verbatim = step.input_dtype == V::kOperand && step.rope_pairs == 0 && step.scale > 0 &&
                             launch_.layout.head_dim * size_of(V::kOperand) % kChunkBytes == 0;
    copy_rows(is_verbatim ? rows_ : 0);
    wait_for_chunks();
    __syncwarp();
    if (!is_verbatim) convert_rows(units);
    show_shared_to_async_proxy();
  }

 private:
  static constexpr uint32_t kBatch = 4;  // rows in flight

  template <typename Byte>
  static ATTND_DEVICE Byte* of_row(Byte* pointer, uint32_t row) {
    return reinterpret_cast<Byte*>(from_lane(reinterpret_cast<uintptr_t>(pointer), row));
  }

  ATTND_DEVICE void copy_to(std::byte* staged) const {
    with_format(task_.step.input_dtype, [&]<DType kType>(Format<kType>) {
      for (uint32_t first = 0; first < rows_; first += kBatch) {
        const auto dims = [&](uint32_t i) { return first + i < rows_ ? launch_.layout.head_dim : 0; };
        typename Vector<V::kDim>::Stored rows[kBatch];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) rows[i].template load<kType>(of_row(source_, first + i), dims(i));
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) rows[i].template store<kType>(of_row(staged, first + i), dims(i));
      }
    });
  }

  // The other rows, and the padding, become zeros.
  ATTND_DEVICE void copy_rows(uint32_t rows) const {
    constexpr uint32_t kChunks = V::kOperandVectorBytes / kChunkBytes;
    const uint32_t byte = lane() % kChunks * kChunkBytes;
    const bool is_padding = byte >= launch_.layout.head_dim * size_of(V::kOperand);
#pragma unroll
    for (uint32_t first = 0; first < kWarpQueries; first += kLanes / kChunks) {
      const uint32_t row = first + lane() / kChunks;
      const std::byte* from = of_row(source_, row) + byte;
      std::byte* to = tile_ + abi::swizzled_offset(row, byte, V::kOperandVectorBytes);
      if (row < rows && !is_padding) {
        copy_chunk(to, from, true);
      } else {
        *reinterpret_cast<uint4*>(to) = {};
      }
    }
  }

  ATTND_DEVICE void convert_rows(float (&units)[2]) const {
    const abi::StepArgs& step = task_.step;
    const float sign = step.scale == 0 ? 0 : copysignf(1, step.scale);
    for (uint32_t first = 0; first < rows_; first += kBatch) {
      const std::byte* from[kBatch];
#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) from[i] = first + i < rows_ ? of_row(source_, first + i) : nullptr;
      Vector<V::kDim> rows[kBatch];
      read_inputs(step.input_dtype, from, launch_.layout.head_dim, rows);
      if (step.rope_pairs != 0) {
        rotate_all<V::kDim, kBatch>(launch_, task_, rows, [&](uint32_t i) { return from_lane(token_, first + i); });
      }

#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) {
        const int exponent = V::kOperand == DType::kF16 ? excess_exponent(rows[i]) : 0;
#pragma unroll
        for (float& x : rows[i].x) x *= sign * power_of_two(-exponent);
        if (first + i == accumulator_row(0)) units[0] = power_of_two(exponent);
        if (first + i == accumulator_row(1)) units[1] = power_of_two(exponent);
        put(first + i, rows[i]);
      }
    }
  }

  // The power of two that, divided out, brings a vector's largest element to the top of f16's range.
  static ATTND_DEVICE int excess_exponent(const Vector<V::kDim>& vector) {
    float largest = 0;
#pragma unroll
    for (const float x : vector.x) largest = fmaxf(largest, fabsf(x));
    const int exponent = static_cast<int>(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23) - 127;
    return max(exponent - 14, -126);
  }

  static ATTND_DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

  ATTND_DEVICE void put(uint32_t row, const Vector<V::kDim>& vector) const {
    const auto stored = vector.template encoded<V::kOperand>();
#pragma unroll
    for (uint32_t quad = 0; quad < vector.kQuads; ++quad) {
      const uint32_t byte = vector.dim(4 * quad) * size_of(V::kOperand);
      if (byte >= V::kOperandVectorBytes) break;
      store_quad<V::kOperand>(tile_ + abi::swizzled_offset(row, byte, V::kOperandVectorBytes), stored.quads[quad]);
    }
  }

  const Launch& launch_;
  const Task& task_;
  uint32_t rows_;
  std::byte* tile_;
  // Lane i has these for row i.
  uint32_t token_;
  const std::byte* source_;
};

}  // namespace attnd::cuda
