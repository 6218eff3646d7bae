// An append whose tensors are already in the cache's format, which makes it a scatter of 16-byte chunks.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

template <typename V>
ATTND_DEVICE bool is_verbatim(const Context& context, const abi::StepArgs& step) {
  return !V::kConverts && V::kKeyDim == V::kValueDim && step.input_dtype == V::kCache &&
         (step.k_rd == nullptr || step.output_dtype == V::kCache) && step.rope_pairs == 0 &&
         context.layout.v_dim == V::kKeyDim;
}

// A kAppend item, read-back included. Each thread reads the bytes that it wrote, and so needs no barrier.
template <typename V>
ATTND_DEVICE void append_verbatim(const Context& context, const Task& task) {
  constexpr uint32_t kChunks = V::kCacheVectorBytes / kChunkBytes;
  constexpr uint32_t kStride = kWarpgroupThreads / kChunks;  // in entries, each one head of one token
  constexpr uint32_t kBatch = 8;                             // that a thread has in flight
  const abi::PoolLayout layout = pool_of<V>(context);
  const abi::Item& item = task.item;
  const abi::StepArgs& step = task.step;
  const uint32_t chunk = thread_in_warpgroup() % kChunks;
  const uint32_t entries = (item.end - item.begin) * layout.kv_heads;
  const size_t first_chunk = size_t{item.token + item.begin - item.position} * layout.kv_heads * kChunks + chunk;
  const uint32_t side_chunks = layout.side_bytes() / kChunkBytes;

  for (uint32_t first = thread_in_warpgroup() / kChunks; first < entries; first += kBatch * kStride) {
    // Calls `visit` with each one's number in the batch, its entry, and its chunk's index in the tensors.
    const auto for_each_entry = [&](auto visit) {
#pragma unroll
      for (uint32_t i = 0, entry = first; i < kBatch; ++i, entry += kStride) {
        if (entry < entries) visit(i, entry, first_chunk + entry * kChunks);
      }
    };
    uint4 keys[kBatch] = {};
    uint4 values[kBatch] = {};
    uint32_t pages[kBatch] = {};
    uint4* slots[kBatch] = {};
    for_each_entry([&](uint32_t i, uint32_t entry, size_t index) {
      if constexpr (V::kOnViews) {
        const abi::Views& views = with_views<V>(context).views;
        keys[i] = __ldcg(reinterpret_cast<const uint4*>(views.k.at(index / kChunks)) + chunk);
        values[i] = __ldcg(reinterpret_cast<const uint4*>(views.v.at(index / kChunks)) + chunk);
      } else {
        keys[i] = __ldcg(static_cast<const uint4*>(step.k) + index);
        values[i] = __ldcg(static_cast<const uint4*>(step.v) + index);
      }
      pages[i] = task.page<V>(context, (item.begin + entry / layout.kv_heads) >> layout.page_shift);
    });
    for_each_entry([&](uint32_t i, uint32_t entry, size_t) {
      const uint32_t position = item.begin + entry / layout.kv_heads;
      const uint32_t head = entry % layout.kv_heads;
      if constexpr (V::kOnViews) {
        const abi::CacheView(&cache)[2] = with_views<V>(context).views.cache;
        const uint32_t slot = position & (layout.page_size() - 1);
        reinterpret_cast<uint4*>(cache[abi::kKey].at(pages[i], slot, head))[chunk] = keys[i];
        reinterpret_cast<uint4*>(cache[abi::kValue].at(pages[i], slot, head))[chunk] = values[i];
      } else {
        slots[i] = reinterpret_cast<uint4*>(context.pool + layout.side_offset(step.layer, pages[i], head, abi::kKey) +
                                            layout.slot_offset(position, chunk * kChunkBytes));
        slots[i][0] = keys[i];
        slots[i][side_chunks] = values[i];
      }
    });
    if (V::kOnViews || step.k_rd == nullptr) continue;
    for_each_entry([&](uint32_t i, uint32_t, size_t) {
      keys[i] = __ldcg(slots[i]);
      values[i] = __ldcg(slots[i] + side_chunks);
    });
    for_each_entry([&](uint32_t i, uint32_t, size_t index) {
      static_cast<uint4*>(step.k_rd)[index] = keys[i];
      static_cast<uint4*>(step.v_rd)[index] = values[i];
    });
  }
  show_global_to_async_proxy();
}

}  // namespace attnd::cuda
