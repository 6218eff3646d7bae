// Keeps a merge from waiting for a block that is not running, in a launch that shares the GPU with other kernels.
//
// A merge may need any block's results, so it starts only once every block has. A block that runs out of other work
// before then offers its merges to the last block to start, and leaves, which makes room for the others.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

// For the dispatcher's warp.
class MergeOffers {
 public:
  ATTND_DEVICE explicit MergeOffers(OfferBoard& board) : board_(board) {}

  // Counts this block as started, and returns whether it is the last.
  ATTND_DEVICE bool start() const {
    const bool is_last = uniform(lane() == 0 && increment_relaxed_gpu(board_.started) == gridDim.x - 1);
    if (is_last && lane() == 0) store_relaxed_gpu(board_.started, 0);
    return is_last;
  }

  // Whether the block is to run its merges, from number `first` on, after the `tasks` that it has posted.
  ATTND_DEVICE bool keeps(uint32_t first, TaskQueue& queue, uint32_t tasks) const {
    do {
      if (have_all_started()) return true;
    } while (!__all_sync(kAllLanes, queue.is_done_before(tasks)));
    if (lane() == 0) store_relaxed_gpu(board_.offers[blockIdx.x], first + 1);
    fence_sc_gpu();  // with the one in `take`: either the last block sees the offer, or this one sees it start
    return have_all_started() && withdraw(blockIdx.x) != abi::kNone;
  }

  // For the last block: the first of some other block's merges, or kNone if no more will be offered.
  ATTND_DEVICE uint32_t take() const {
    __syncwarp();
    fence_sc_gpu();
    while (true) {
      uint32_t block = abi::kNone;
#pragma unroll
      for (uint32_t first = 0; first < kMostBlocks; first += kLanes) {
        if (load_relaxed_gpu(board_.offers[first + lane()]) != 0) block = first + lane();
      }
      block = __reduce_min_sync(kAllLanes, block);
      if (block == abi::kNone) return abi::kNone;
      if (const uint32_t first = withdraw(block); first != abi::kNone) return first;
    }
  }

 private:
  static_assert(kMostBlocks % kLanes == 0);

  // This block has counted itself, so only the last to start can have brought the count back to 0.
  ATTND_DEVICE bool have_all_started() const { return uniform(lane() == 0 && load_relaxed_gpu(board_.started) == 0); }

  // Of those who try at once, one gets the offer, and the others kNone.
  ATTND_DEVICE uint32_t withdraw(uint32_t block) const {
    return uniform(lane() == 0 ? exchange_relaxed_gpu(board_.offers[block], 0) : 0) - 1;
  }

  OfferBoard& board_;
};

}  // namespace attnd::cuda
