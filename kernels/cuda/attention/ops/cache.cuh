// The operations that only move bytes: appends, reads, page copies and uploads.
#pragma once

#include "attnd/kernels/cuda/attention/ops/inputs.cuh"
#include "attnd/kernels/cuda/attention/ops/packing.cuh"
#include "attnd/kernels/cuda/attention/ops/rope.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

// The tokens and heads that an item appends or reads. An entry is one head of one token: a key and a value.
template <typename V>
class Entries {
 public:
  using Stored = typename Vector<V::kDim>::Stored;
  static constexpr uint32_t kBatch = 4;  // that a warp has in flight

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
  ATTND_DEVICE uint32_t token(uint32_t i) const { return from_lane(position_, i) - task_.item.position; }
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
      for_each_quad(i, [&](uint32_t quad, std::byte* to_key, std::byte* to_value) {
        store_quad<V::kCache>(to_key, key.quads[quad]);
        store_quad<V::kCache>(to_value, value.quads[quad]);
      });
    }
  }

  ATTND_DEVICE void load(uint32_t i, Stored& key, Stored& value) const {
    if constexpr (V::kPacked) {
      for_each_span(i, [&](uint32_t quad, abi::Side side, PackedSpan from) {
        (side == abi::kKey ? key : value).quads[quad] = restore_span<V::kSpan>(from);
      });
    } else {
      for_each_quad(i, [&](uint32_t quad, const std::byte* from_key, const std::byte* from_value) {
        key.quads[quad] = load_quad<V::kCache>(from_key);
        value.quads[quad] = load_quad<V::kCache>(from_value);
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
      for (uint32_t quad = 0; quad < Vector<V::kDim>::kQuads; ++quad) {
        const uint32_t value = quad * V::kSpan;
        visit(quad, side,
              PackedSpan{from_lane(first + layout.body_offset(position_, value), i),
                         from_lane(first + layout.tail_offset(head_, side, position_, value), i), slot});
      }
    }
  }

  // Calls `visit` with the number of each of the lane's quads, and where the pool has it for the key and the value.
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
      for_each_dim(context_.layout.head_dim,
                   [&](uint32_t quad, uint32_t byte) { visit(quad, key + byte, value + byte); });
    } else {
      std::byte* keys = context_.pool + from_lane(layout.side_offset(task_.step.layer, page_, head_, abi::kKey), i);
      const uint32_t position = from_lane(position_, i);
      for_each_dim(V::kDim, [&](uint32_t quad, uint32_t byte) {
        std::byte* key = keys + layout.slot_offset(position, byte);
        visit(quad, key, key + layout.side_bytes());
      });
    }
  }

  template <typename Visit>
  static ATTND_DEVICE void for_each_dim(uint32_t dims, Visit visit) {
#pragma unroll
    for (uint32_t quad = 0; quad < Vector<V::kDim>::kQuads; ++quad) {
      const uint32_t dim = Vector<V::kDim>::dim(4 * quad);
      if (dim < dims) visit(quad, dim * size_of(V::kCache));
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
ATTND_DEVICE auto to_cache(Vector<V::kDim> vector, float scale) {
  if constexpr (V::kWidens) {
#pragma unroll
    for (float& x : vector.x) x = without_overflow(__fdiv_rn(x, scale), isfinite(x));
  }
  return vector.template encoded<V::kCache, V::kPacked>();
}

template <typename V>
ATTND_DEVICE Vector<V::kDim> from_cache(const typename Entries<V>::Stored& stored, float scale) {
  auto vector = Vector<V::kDim>::template decoded<V::kCache>(stored);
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
      from[kBatch + i] = entries.has(i) ? inputs.v(index) : nullptr;
    }
    Vector<V::kDim> vectors[2 * kBatch];
    inputs.read(from, vectors);
    if (!V::kOnViews && step.rope_pairs != 0) {
      rotate_all<V::kDim, kBatch>(context, task, vectors, [&](uint32_t i) { return entries.token(i); });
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
        from_cache<V>(values[i], step.v_scale)
            .template write<kType, V::kPacked>(step.v_rd, index, context.layout.head_dim);
      }
    });
  });
}

// By a warpgroup. Everything is a multiple of 16 bytes.
ATTND_DEVICE void copy_bytes(std::byte* to, const std::byte* from, uint64_t bytes) {
  constexpr uint32_t kLoads = 8;  // in flight
  const uint32_t chunks = bytes / sizeof(uint4);
  for (uint32_t first = thread_in_warpgroup(); first < chunks; first += kLoads * kWarpgroupThreads) {
    uint4 held[kLoads] = {};
#pragma unroll
    for (uint32_t i = 0, chunk = first; i < kLoads; ++i, chunk += kWarpgroupThreads) {
      if (chunk < chunks) held[i] = __ldcg(reinterpret_cast<const uint4*>(from) + chunk);
    }
#pragma unroll
    for (uint32_t i = 0, chunk = first; i < kLoads; ++i, chunk += kWarpgroupThreads) {
      if (chunk < chunks) reinterpret_cast<uint4*>(to)[chunk] = held[i];
    }
  }
}

template <typename V>
ATTND_DEVICE void copy_page(const Context& context, const Task& task) {
  const uint32_t from = task.page<V>(context, 0);
  const uint32_t to = task.page<V>(context, 1);
  for (uint32_t layer = task.item.begin; layer < task.item.end; ++layer) {
    const auto page = [&](uint32_t id) {
      return context.pool + pool_of<V>(context).side_offset(layer, id, 0, abi::kKey);
    };
    copy_bytes(page(to), page(from), pool_of<V>(context).page_bytes());
  }
  show_global_to_async_proxy();
}

ATTND_DEVICE void upload(const Context& context, const Task& task) {
  const abi::Item& item = task.item;
  // The last threads take the patches, since a short copy leaves them idle.
  for (uint32_t i = kWarpgroupThreads - 1 - thread_in_warpgroup(); i < item.pieces; i += kWarpgroupThreads) {
    const auto [offset, page] = __ldcg(reinterpret_cast<const uint2*>(context.host_arena + item.table) + i);
    *reinterpret_cast<uint32_t*>(context.arena + offset) = page;
  }
  copy_bytes(context.arena + item.begin, context.host_arena + item.begin, item.end - item.begin);
}

}  // namespace attnd::cuda
