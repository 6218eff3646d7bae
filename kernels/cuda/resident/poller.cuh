// The poller: the one warp of the grid that reads the ring. It relays each command, and decides when the kernel leaves.
#pragma once

#include "attnd/kernels/cuda/resident/watchdog.cuh"

namespace attnd::cuda {

// Lets the prefetchers start, and tells the host how they have done so far.
ATTND_DEVICE void announce_idle(const Launch& launch, uint64_t next) {
  Relay& relay = *launch.relay;
  if (lane() == 0) {
    store_release_gpu(relay.idle_before, next);
    const uint64_t guessed = load_relaxed_gpu(relay.look_ahead.guessed_tiles);
    const uint64_t used = load_relaxed_gpu(relay.look_ahead.used_tiles);
    store_relaxed_sys(launch.ring->look_ahead.guessed_tiles, guessed);
    store_relaxed_sys(launch.ring->look_ahead.used_tiles, used);
  }
  __syncwarp();
}

ATTND_DEVICE void run_poller(const Launch& launch) {
  abi::Ring& ring = *launch.ring;
  Relay& relay = *launch.relay;
  uint64_t next = load_relaxed_gpu(relay.first_command);
  bool busy = false;  // a command that was relayed may not be complete
  uint64_t idle_since = nanoseconds();
  AbortTimer abort_timer;

  while (true) {
    const uint32_t slot = next % abi::kCommandSlots;
    const abi::Control control = load_relaxed_sys(ring.control);
    const uint64_t word = load_acquire_sys(ring.slots[slot].words[lane()]);
    if (__all_sync(kAllLanes, control == abi::Control::kRun && abi::has_tag(word, next))) {
      // Release: other blocks never read the ring, so only this orders their reads after what the host wrote.
      store_release_gpu(relay.slots[slot].words[lane()], word);
      ++next;
      busy = true;
      continue;
    }

    const uint64_t now = nanoseconds();
    if (busy) {
      busy = !__all_sync(kAllLanes, is_complete(relay, next - 1));
      if (!busy) announce_idle(launch, next);
      idle_since = now;
      abort_timer.check(control, now);
      continue;
    }
    const bool parks = now - idle_since >= launch.park_after_ns;
    if (__any_sync(kAllLanes, parks || control == abi::Control::kLeave || control == abi::Control::kAbort)) break;
  }

  // A command may have come since the last poll. The host will see `parks`, and the next launch starts from it.
  if (lane() != 0) return;
  store_relaxed_gpu(relay.first_command, next);
  store_relaxed_gpu(relay.parks, launch.number);
  store_release_sys(ring.parks, launch.number);
}

}  // namespace attnd::cuda
