// The retirer: a warp that reports the block's part of each command done, so that no consumer waits on the fences.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/attention/block/timeline.cuh"
#include "attnd/kernels/cuda/resident/launch.h"

namespace attnd::cuda {

template <typename V>
ATTND_DEVICE void run_retirer(const Launch& launch, TaskQueue& queue) {
  queue.watch([&](Task& task) {
    const uint64_t command = task.command;
    const bool ends_command = task.ends_command;
    task.done.wait(task.parity);
    task.vacant.arrive_as_warp();

    // The chain of increments hands every block's writes to the last, whose acknowledgement releases them to the host.
    const uint32_t slot = command % abi::kCommandSlots;
    if (ends_command && lane() == 0 &&
        increment_acq_rel_gpu(launch.relay->arrivals[slot].count) == arrivals_after(command, gridDim.x)) {
      launch.relay->tickets[slot].count = 0;
      store_release_sys(launch.ring->acknowledgements[slot].completed, command + 1);
      mark<V>(launch, abi::kAcknowledged);
      if (V::kPacked) store_relaxed_sys(launch.ring->wide_vectors, load_relaxed_gpu(launch.relay->wide_vectors));
    }
    __syncwarp();
  });
}

}  // namespace attnd::cuda
