// Where a thread stands in its block, and the registers and clock that it has.
#pragma once

#include <cstdint>

// A real call anywhere in the kernel makes ptxas serialise wgmma.
#define ATTND_DEVICE __device__ __forceinline__

namespace attnd::cuda {

constexpr uint32_t kLanes = 32;
constexpr uint32_t kAllLanes = ~0U;
constexpr uint32_t kWarps = 4;  // in a warpgroup
constexpr uint32_t kWarpgroupThreads = kWarps * kLanes;

template <typename T>
ATTND_DEVICE T from_lane(T value, uint32_t lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <typename T>
ATTND_DEVICE T* from_lane(T* pointer, uint32_t lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<uintptr_t>(pointer), lane));
}

// Tells the compiler that a value is the same in every lane, so that it may live in a uniform register.
//
// One shuffle or vote in a branch that ptxas cannot prove uniform makes it distrust the role's whole loop. The code is
// then a third longer, and has BRA.DIV in it. So a spin that any lane can leave alone votes on when to leave.
ATTND_DEVICE uint32_t uniform(uint32_t value) { return from_lane(value, 0); }

// Volatile, or the compiler would lift all that follows from it out of a role's endless loop, and run out of registers.
ATTND_DEVICE uint32_t thread_in_block() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

ATTND_DEVICE uint32_t lane() { return thread_in_block() % kLanes; }
ATTND_DEVICE uint32_t thread_in_warpgroup() { return thread_in_block() % kWarpgroupThreads; }
// The whole warp must call these two.
ATTND_DEVICE uint32_t warp() { return uniform(thread_in_block() / kLanes % kWarps); }
ATTND_DEVICE uint32_t warpgroup() { return uniform(thread_in_block() / kWarpgroupThreads); }

// Each lane writes its word of a struct.
template <typename T>
ATTND_DEVICE void put_word(T& to, uint32_t word) {
  if (lane() < sizeof(T) / sizeof(word)) reinterpret_cast<volatile uint32_t*>(&to)[lane()] = word;
}

ATTND_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// `base + offset`, for where the compiler has lost track of its being in shared memory, and would use generic accesses.
ATTND_DEVICE std::byte* in_shared(const void* base, uint32_t offset) {
  return static_cast<std::byte*>(__cvta_shared_to_generic(shared_address(base) + offset));
}

template <uint32_t kRegisters>
ATTND_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <uint32_t kRegisters>
ATTND_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

ATTND_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace attnd::cuda
