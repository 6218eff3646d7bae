// Barriers within a block.
#pragma once

#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

// compute-sanitizer 13.0 misreads two forms that PTX allows. racecheck does not count what a warp's other lanes did
// before a __syncwarp as released by the one that arrives, and synccheck miscounts a cp.async.mbarrier.arrive that has
// no .noinc, even libcu++'s. Plain barriers have the same phases without those forms, and are slower.
constexpr bool kPlainBarriers = ATTND_PLAIN_BARRIERS;

// Waits until this thread's `copy_chunk`s have landed.
ATTND_DEVICE void wait_for_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An mbarrier in shared memory. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  ATTND_DEVICE void init(uint32_t arrivals) {
    if (kPlainBarriers) arrivals *= kLanes;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Releases the whole warp's writes, as `count` arrivals.
  ATTND_DEVICE void arrive_as_warp(uint32_t count = 1) {
    __syncwarp();
    if (kPlainBarriers) return arrive(count);
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }"
                 :
                 : "r"(address()), "r"(count)
                 : "memory");
  }

  // One arrival, which also holds the phase open for that many bytes of bulk copies.
  ATTND_DEVICE void arrive_as_warp_expecting(uint32_t bytes) {
    __syncwarp();
    if (kPlainBarriers) return expect(bytes / kLanes), arrive(1);
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Holds the phase open for that many bytes of this thread's bulk copies. It is not one of the phase's arrivals.
  ATTND_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Holds the phase open until this thread's `copy_chunk`s have landed. It is not one of the phase's arrivals.
  ATTND_DEVICE void expect_chunks() {
    if (kPlainBarriers) return wait_for_chunks();
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier is as if a phase of parity 1 had just ended.
  ATTND_DEVICE void wait(uint32_t parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }

  // The same, but it gives up after a while that the hardware chooses.
  ATTND_DEVICE bool try_wait(uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended != 0;
  }

  ATTND_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended != 0;
  }

  ATTND_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  ATTND_DEVICE void arrive(uint32_t count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  uint64_t state_;
};

// The hardware's numbered barriers. Number 0 is __syncthreads.
ATTND_DEVICE void sync_at(uint32_t number, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

ATTND_DEVICE void arrive_at(uint32_t number, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace attnd::cuda
