// Asynchronous copies from global to shared memory. All of them read through L2 alone, and so are never stale.
#pragma once

#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

constexpr uint32_t kChunkBytes = 16;

// How L2 should treat the bytes that a bulk copy brings.
ATTND_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t first;
  uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

ATTND_DEVICE void copy_bulk(void* to, const void* from, uint32_t bytes, Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(landed.address()), "l"(policy)
      : "memory");
}

// The box of a tensor map that starts at those coordinates.
ATTND_DEVICE void copy_box(void* to, const void* map, const uint32_t (&at)[5], Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
      :
      : "r"(shared_address(to)), "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
        "r"(landed.address()), "l"(policy)
      : "memory");
}

ATTND_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

ATTND_DEVICE void prefetch_to_l2(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

ATTND_DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Reads nothing unless it is `real`, and does not branch.
ATTND_DEVICE uint4 load_or_zeros(const uint4& from, bool real) {
  uint4 words = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(&from), "r"(uint32_t{real}));
  return words;
}

// Copies a chunk or, if it is not `real`, reads nothing and writes zeros.
ATTND_DEVICE void copy_chunk(void* to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(real ? kChunkBytes : 0)
               : "memory");
}

// Bulk copies and wgmma go through the async proxy, which sees ordinary stores and chunks only after such a fence.
ATTND_DEVICE void show_shared_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
ATTND_DEVICE void show_global_to_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace attnd::cuda
