// The operations that only move bytes: copies of pages and of slots, and uploads.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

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
    const auto page = [&](uint32_t id) { return context.pool + context.layout.page_offset(layer, id); };
    copy_bytes(page(to), page(from), pool_of<V>(context).page_bytes());
  }
  show_global_to_async_proxy();
}

// A thread has the same words of every slot, so that its own order is enough.
template <typename V>
ATTND_DEVICE void copy_slots(const Context& context, const Task& task) {
  constexpr uint32_t kLoads = 2;  // in flight
  const abi::PoolLayout layout = pool_of<V>(context);
  const abi::Item& item = task.item;
  const uint32_t words = layout.slot_words();
  const uint32_t count = (item.end - item.begin) * words;
  for (uint32_t first = thread_in_warpgroup(); first < count; first += kLoads * kWarpgroupThreads) {
    for (uint32_t copy = 0; copy < item.pieces; ++copy) {
      const auto for_each_word = [&](uint32_t end, auto visit) {  // 0 for the source, and 1 for the target
        const uint32_t page = task.word(context, item.table + 4 * copy + end);
        const uint32_t position = task.word(context, item.table + 4 * copy + 2 + end);
#pragma unroll
        for (uint32_t i = 0, n = first; i < kLoads; ++i, n += kWarpgroupThreads) {
          const uint64_t offset =
              layout.page_offset(item.begin + n / words, page) + layout.word_offset(position, n % words);
          if (n < count) visit(i, reinterpret_cast<uint32_t*>(context.pool + offset));
        }
      };
      uint32_t held[kLoads] = {};
      for_each_word(0, [&](uint32_t i, const uint32_t* word) { held[i] = __ldcg(word); });
      for_each_word(1, [&](uint32_t i, uint32_t* word) { *word = held[i]; });
    }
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
