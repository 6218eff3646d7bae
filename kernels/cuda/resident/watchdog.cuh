// The watchdog: the way out of every spin in the kernel.
#pragma once

#include "attnd/kernels/cuda/ptx/ordering.cuh"
#include "attnd/kernels/cuda/resident/launch.h"

namespace attnd::cuda {

ATTND_DEVICE bool is_complete(const Relay& relay, uint64_t command) {
  return load_acquire_gpu(relay.arrivals[command % abi::kCommandSlots].count) >= arrivals_after(command, gridDim.x);
}

// After kAbort, commands in flight get a while to end by themselves, which spares the process its CUDA context.
class AbortTimer {
 public:
  ATTND_DEVICE void check(abi::Control control, uint64_t now) {
    if (control == abi::Control::kAbort) trap_at_ = min(trap_at_, now + kGraceNs);
    if (now > trap_at_) __trap();
  }

 private:
  static constexpr uint64_t kGraceNs = 1'000'000'000;

  uint64_t trap_at_ = ~uint64_t{0};
};

// Takes the place of the poller and the stagers in a launch of one command. Only the last block to start keeps it, as
// an earlier one would hold an SM that another needs. It seldom asks the host, since the launch cannot end meanwhile.
ATTND_DEVICE void run_watchdog(const Launch& launch) {
  constexpr uint64_t kIntervalNs = 10'000'000;
  if (lane() != 0 || atomicInc(&launch.relay->watchdogs, gridDim.x - 1) != gridDim.x - 1) return;
  store_relaxed_sys(launch.ring->begun, launch.single.number + 1);
  AbortTimer timer;
  for (uint64_t asked = nanoseconds(); !is_complete(*launch.relay, launch.single.number);) {
    if (const uint64_t now = nanoseconds(); now - asked > kIntervalNs) {
      timer.check(load_relaxed_sys(launch.ring->control), now);
      asked = now;
    }
  }
}

}  // namespace attnd::cuda
