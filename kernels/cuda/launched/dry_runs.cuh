// What consumer 1 does while its block's first item and first tiles are on their way.
//
// A model's weights push the kernel's code out of every cache between two layers, and fetching it from DRAM behind K
// and V takes about 6 µs. So each block first runs one of the paths that it will need, with results that go to spare
// scratch, and then finds the other paths in L2. Where the consumers split the columns, only merges are run so: to
// attend would take them both, and hold up the first item for longer than it saves.
#pragma once

#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/launched/launch.h"

namespace attnd::cuda {

enum class DryPath { kMaskedTile, kWholeTiles, kOutputs, kFewPieces, kManyPieces, kCount };

ATTND_DEVICE DryPath dry_path() { return static_cast<DryPath>(blockIdx.x % static_cast<uint32_t>(DryPath::kCount)); }

// The first attends or, for the second to merge, writes a result.
template <typename V>
ATTND_DEVICE abi::Item dry_item(uint32_t count, uint32_t partial) {
  const DryPath path = dry_path();
  const bool merges = path == DryPath::kFewPieces || path == DryPath::kManyPieces;
  const abi::Op first = merges ? abi::Op::kPoison : V::kSplitsColumns ? abi::Op::kNothing : abi::Op::kAttend;
  const abi::Op second = merges ? abi::Op::kMerge : abi::Op::kNothing;
  return {.op = count == 0 ? first : second,
          .position = 2 * V::kTileTokens,
          .end = path == DryPath::kWholeTiles ? 2 * V::kTileTokens : 1,
          .queries = 1,
          .partial = path == DryPath::kOutputs ? abi::kNone : partial,
          .pieces = path == DryPath::kFewPieces ? 2U : 8U};
}

// By every thread, while thread 0 sets up the barriers and before the roles start.
template <typename V>
ATTND_DEVICE void post_dry_runs(const ViewLaunch& launch, TaskQueue& queue) {
  const uint32_t warp_in_block = uniform(thread_in_block() / kLanes);
  if (warp_in_block == 0) {
    for (uint32_t count = 0; count < kDryRuns; ++count) {
      queue.first(count).appended.arrive_as_warp(kWarps);
      queue.first(count).posted.arrive_as_warp();
    }
  } else if (warp_in_block <= kDryRuns && lane() == 0) {
    const uint32_t partial = launch.planned_partials + blockIdx.x * kDryRunPartials;
    Task& task = queue.first(warp_in_block - 1);
    task.item = dry_item<V>(warp_in_block - 1, partial);
    task.step = launch.step;
    task.step.out = launch.scratch.sums + size_t{partial + 1} * V::kValueDim;
    task.step.lse = nullptr;
    task.owner = 1;
    task.is_dry_run = true;
    task.tiles_before = task.parity = 0;
    task.starts_command = task.ends_command = task.ends_launch = false;
  }
}

}  // namespace attnd::cuda
