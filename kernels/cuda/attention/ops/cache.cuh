// Appends and reads: from a step's tensors to the pool, and back.
#pragma once

#include "attnd/kernels/abi/tree.h"
#include "attnd/kernels/cuda/attention/ops/inputs.cuh"
#include "attnd/kernels/cuda/attention/ops/packing.cuh"
#include "attnd/kernels/cuda/attention/ops/rope.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

// The tokens and heads that an item appends or reads. An entry is one head of one token: a key and, unless that is
// latent, a value.
template <typename V>
class Entries {
 public:
  using Stored = typename Vector<V::kKeyDim>::Stored;
  static constexpr uint32_t kBatch = V::kKeyDim > 256 ? 1 : 4;  // that a warp has in flight

  ATTND_DEVICE Entries(const Context& context, const Task& task) : context_(context), task_(task) {
    const abi::Item& item = task.item;
    const bool is_inline = item.op == abi::Op::kAttend;
    first_position_ = max(item.begin, item.position);
    first_head_ = is_inline ? item.head : 0;
    heads_ = is_inline ? 1 : context.layout.kv_heads;
    count_ = (item.end - first_position_) * heads_;
  }

  // Calls `visit` for each of this warp's batches. The last warp takes the first: in decode, the first has q to load.
  template <typename Visit>
  ATTND_DEVICE void for_each_batch(Visit visit) {
    const abi::PoolLayout layout = pool_of<V>(context_);
    for (uint32_t first = (kWarps - 1 - warp()) * kBatch; first < count_; first += kWarps * kBatch) {
      size_ = min(kBatch, count_ - first);
      const uint32_t entry = first + min(lane(), size_ - 1);
      position_ = first_position_ + entry / heads_;
      head_ = first_head_ + entry % heads_;
      page_ = task_.page<V>(context_, position_ >> layout.page_shift);
      visit();
    }
  }

  // The rest are of entry `i` of the batch, which lane `i` knows. Past its end, they repeat the last.
  ATTND_DEVICE bool has(uint32_t i) const { return i < size_; }
  ATTND_DEVICE uint32_t rope_offset(uint32_t i) const {
    return abi::depth_of(task_.item, from_lane(position_, i) - task_.item.position, task_.words(context_));
  }
  // In k, v, k_rd and v_rd.
  ATTND_DEVICE uint32_t index(uint32_t i) const {
    return from_lane((task_.item.token + position_ - task_.item.position) * context_.layout.kv_heads + head_, i);
  }

  ATTND_DEVICE float scale(uint32_t i, abi::Side side) const {
    if constexpr (V::kOnViews) return with_views<V>(context_).views.scales[side].of(from_lane(head_, i));
    return side == abi::kKey ? task_.step.k_scale : task_.step.v_scale;
  }

  ATTND_DEVICE void store(uint32_t i, const Stored& key, const Stored& value) const {
    if constexpr (V::kPacked) {
      for_each_span(i, [&](uint32_t quad, abi::Side side, PackedSpan to) {
        const bool is_wide = pack_span<V::kSpan>((side == abi::kKey ? key : value).quads[quad], to);
        if (!V::kOnViews && is_wide && lane() == 0) add_relaxed_gpu(*context_.wide_vectors, 1);
      });
    } else {
      for_each_quad(i, [&](uint32_t quad, abi::Side side, std::byte* to) {
        store_quad<V::kCache>(to, (side == abi::kKey ? key : value).quads[quad]);
      });
    }
  }

  ATTND_DEVICE void load(uint32_t i, Stored& key, Stored& value) const {
    if constexpr (V::kPacked) {
      for_each_span(i, [&](uint32_t quad, abi::Side side, PackedSpan from) {
        (side == abi::kKey ? key : value).quads[quad] = restore_span<V::kSpan>(from);
      });
    } else {
      for_each_quad(i, [&](uint32_t quad, abi::Side side, const std::byte* from) {
        (side == abi::kKey ? key : value).quads[quad] = load_quad<V::kCache>(from);
      });
    }
  }

 private:
  // A span is one of each lane's quads.
  template <typename Visit>
  ATTND_DEVICE void for_each_span(uint32_t i, Visit visit) const {
    const abi::PoolLayout layout = pool_of<V>(context_);
    const uint32_t slot = from_lane(position_, i) % abi::PackedGroup::kSlots;
#pragma unroll
    for (const abi::Side side : {abi::kKey, abi::kValue}) {
      std::byte* first = side_of<V>(context_, task_, page_, head_, side);
#pragma unroll
      for (uint32_t quad = 0; quad < Vector<V::kKeyDim>::kQuads; ++quad) {
        const uint32_t value = quad * V::kSpan;
        visit(quad, side,
              PackedSpan{from_lane(first + layout.body_offset(position_, value), i),
                         from_lane(first + layout.tail_offset(head_, side, position_, value), i), slot});
      }
    }
  }

  // Calls `visit` with the number of each of the lane's quads, its side, and where the pool has it.
  template <typename Visit>
  ATTND_DEVICE void for_each_quad(uint32_t i, Visit visit) const {
    const abi::PoolLayout layout = pool_of<V>(context_);
    if constexpr (V::kOnViews) {
      const auto vector = [&](abi::Side side) {
        return from_lane(
            with_views<V>(context_).views.cache[side].at(page_, position_ & (layout.page_size() - 1), head_), i);
      };
      std::byte* key = vector(abi::kKey);
      std::byte* value = vector(abi::kValue);
      for_each_dim(context_.layout, [&](uint32_t quad, abi::Side side, uint32_t byte) {
        visit(quad, side, (side == abi::kKey ? key : value) + byte);
      });
    } else {
      std::byte* keys = context_.pool + from_lane(layout.side_offset(task_.step.layer, page_, head_, abi::kKey), i);
      const uint32_t position = from_lane(position_, i);
      for_each_dim(layout, [&](uint32_t quad, abi::Side side, uint32_t byte) {
        visit(quad, side, keys + layout.slot_offset(position, byte, side) + side * layout.side_bytes());
      });
    }
  }

  template <typename Visit>
  static ATTND_DEVICE void for_each_dim(const abi::PoolLayout& layout, Visit visit) {
#pragma unroll
    for (uint32_t quad = 0; quad < Vector<V::kKeyDim>::kQuads; ++quad) {
      const uint32_t dim = Vector<V::kKeyDim>::dim(4 * quad);
      if (dim < layout.head_dim) visit(quad, abi::kKey, dim * size_of(V::kCache));
      if (dim < layout.v_dim && !V::kLatent) visit(quad, abi::kValue, dim * size_of(V::kCache));
    }
  }

  const Context& context_;
  const Task& task_;
  uint32_t first_position_;
  uint32_t first_head_;
  uint32_t heads_;
  uint32_t count_;

  uint32_t size_;
  uint32_t position_;
  uint32_t head_;
  uint32_t page_;
};

template <typename V>
ATTND_DEVICE auto to_cache(Vector<V::kKeyDim> vector, float scale) {
  if constexpr (V::kWidens) {
#pragma unroll
    for (float& x : vector.x) x = without_overflow(__fdiv_rn(x, scale), isfinite(x));
  }
  return vector.template encoded<V::kCache, V::kPacked>();
}

template <typename V>
ATTND_DEVICE Vector<V::kKeyDim> from_cache(const typename Entries<V>::Stored& stored, float scale) {
  auto vector = Vector<V::kKeyDim>::template decoded<V::kCache>(stored);
  if constexpr (V::kWidens) {
#pragma unroll
    for (float& x : vector.x) x = without_overflow(x * scale, isfinite(x));
  }
  return vector;
}

// In attnd's own pool it writes the padding too, as zeros.
template <typename V>
ATTND_DEVICE void append(const Context& context, const Task& task) {
  constexpr uint32_t kBatch = Entries<V>::kBatch;
  const abi::StepArgs& step = task.step;
  const Inputs<V> inputs(context, task);
  Entries<V> entries(context, task);
  entries.for_each_batch([&] {
    const void* from[2 * kBatch];  // keys, then values
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t index = entries.index(i);
      from[i] = entries.has(i) ? inputs.k(index) : nullptr;
      from[kBatch + i] = entries.has(i) && !V::kLatent ? inputs.v(index) : nullptr;
    }
    Vector<V::kKeyDim> vectors[2 * kBatch];
    inputs.template read<kBatch>(from, vectors);
    if (!V::kOnViews && step.rope_pairs != 0) {
      rotate_all<V, kBatch>(context, task, vectors, [&](uint32_t i) { return entries.rope_offset(i); });
    }

#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) {
      if (!entries.has(i)) break;
      const auto key = to_cache<V>(vectors[i], entries.scale(i, abi::kKey));
      const auto value = to_cache<V>(vectors[kBatch + i], entries.scale(i, abi::kValue));
      entries.store(i, key, value);
    }
  });
}

// After an append, each warp reads the bytes that it wrote, and so needs no wider barrier.
template <typename V>
ATTND_DEVICE void read_back(const Context& context, const Task& task) {
  constexpr uint32_t kBatch = Entries<V>::kBatch;
  const abi::StepArgs& step = task.step;
  Entries<V> entries(context, task);
  if (V::kPacked) __syncwarp();
  entries.for_each_batch([&] {
    typename Entries<V>::Stored keys[kBatch];
    typename Entries<V>::Stored values[kBatch];
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) entries.load(i, keys[i], values[i]);
    with_format<V>(step.output_dtype, [&]<DType kType>(Format<kType>) {
#pragma unroll
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (!entries.has(i)) break;
        const uint32_t index = entries.index(i);
        from_cache<V>(keys[i], step.k_scale)
            .template write<kType, V::kPacked>(step.k_rd, index, context.layout.head_dim);
        if (V::kLatent) continue;
        from_cache<V>(values[i], step.v_scale)
            .template write<kType, V::kPacked>(step.v_rd, index, context.layout.v_dim);
      }
    });
  });
}

}  // namespace attnd::cuda
