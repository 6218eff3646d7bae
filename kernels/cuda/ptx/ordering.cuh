// Every access by which blocks signal to each other (scope gpu) or to the host (scope sys).
//
// Other data that changes while the kernel is resident is read with __ldcg, since L1 may hold its old value.
#pragma once

#include "attnd/kernels/cuda/ptx/tagged.h"
#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

ATTND_DEVICE uint64_t load_acquire_gpu(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

ATTND_DEVICE uint64_t load_relaxed_gpu(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

// One 128-bit access, which unlike a vector of two words cannot tear.
ATTND_DEVICE Tagged load_relaxed_gpu(const Tagged& word) {
  Tagged value;
  asm volatile("{ .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }"
               : "=l"(value.bits), "=l"(value.tag)
               : "l"(&word)
               : "memory");
  return value;
}

// In these two, only each 32-bit word is safe from tearing.
ATTND_DEVICE uint2 load_relaxed_gpu(const uint2& words) {
  uint2 value;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(&words) : "memory");
  return value;
}

ATTND_DEVICE uint4 load_relaxed_gpu(const uint4& words) {
  uint4 value;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(&words)
               : "memory");
  return value;
}

ATTND_DEVICE uint64_t load_acquire_sys(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

template <typename Enum>
ATTND_DEVICE Enum load_relaxed_sys(const Enum& word) {
  static_assert(sizeof(Enum) == sizeof(uint32_t));
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return static_cast<Enum>(value);
}

ATTND_DEVICE void store_relaxed_gpu(uint64_t& word, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

ATTND_DEVICE void store_relaxed_gpu(Tagged& word, Tagged value) {
  asm volatile("{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.gpu.global.b128 [%0], both; }"
               :
               : "l"(&word), "l"(value.bits), "l"(value.tag)
               : "memory");
}

// Each of the two words is a signal of its own.
ATTND_DEVICE void store_relaxed_gpu(float2& words, float2 value) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(&words), "f"(value.x), "f"(value.y));
}

ATTND_DEVICE void store_relaxed_sys(uint64_t& word, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

ATTND_DEVICE void store_release_gpu(uint64_t& word, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

ATTND_DEVICE void store_release_sys(uint64_t& word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

ATTND_DEVICE void add_relaxed_gpu(uint64_t& count, uint64_t more) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&count), "l"(more) : "memory");
}

ATTND_DEVICE void raise_relaxed_gpu(uint64_t& word, uint64_t least) {
  asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(&word), "l"(least) : "memory");
}

ATTND_DEVICE void add_release_gpu(uint64_t& count, uint64_t more) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(&count), "l"(more) : "memory");
}

// These two return what the word held.
ATTND_DEVICE uint64_t increment_relaxed_gpu(uint64_t& count) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(&count) : "memory");
  return old;
}

ATTND_DEVICE uint64_t exchange_relaxed_gpu(uint64_t& word, uint64_t value) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %2;" : "=l"(old) : "l"(&word), "l"(value) : "memory");
  return old;
}

// Of two threads that each store, pass this and load, at least one sees the other's store.
ATTND_DEVICE void fence_sc_gpu() { asm volatile("fence.sc.gpu;" ::: "memory"); }

// Returns the new count.
ATTND_DEVICE uint64_t increment_acq_rel_gpu(uint64_t& count) {
  uint64_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(&count) : "memory");
  return old + 1;
}

}  // namespace attnd::cuda
