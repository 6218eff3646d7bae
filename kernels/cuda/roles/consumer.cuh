// A consumer: a warpgroup that runs the items themselves.
#pragma once

#include "attnd/kernels/cuda/ops/attend.cuh"
#include "attnd/kernels/cuda/ops/cache.cuh"
#include "attnd/kernels/cuda/ops/merge.cuh"

namespace attnd::cuda {

template <typename V>
ATTND_DEVICE void run_consumer(const Launch& launch, Shared<V>& shared, const Team team) {
  TileReader keys(shared.keys());
  TileReader values(shared.values());
  if (team.number == 1) team.pass_turn();

  shared.queue.read([&](Task& task) {
    const Owner owner = uniform(task.owner);
    if (owner != team.number && owner != kBoth) return;
    const auto op = static_cast<abi::Op>(uniform(static_cast<uint32_t>(task.item.op)));

    const bool appends = op == abi::Op::kAppend || task.item.appends;
    if (appends) append<V>(launch, task);
    if (task.item.appends) task.appended.arrive_as_warp();

    switch (op) {
      case abi::Op::kAttend: attend<V>(launch, task, team, shared.query_tiles[team.number], keys, values); break;
      case abi::Op::kMerge: merge<V>(launch, task); break;
      case abi::Op::kCopyPage: copy_page(launch, task); break;
      case abi::Op::kUpload: upload(launch, task); break;
      default: break;
    }

    // These come last, as the step's outputs need not wait for them.
    if (appends) show_global_to_async_proxy();
    if (op == abi::Op::kRead || (appends && task.step.k_rd != nullptr)) read_back<V>(launch, task);
  });
  if (team.number == 0) team.await_turn();  // leaves no barrier half reached
}

}  // namespace attnd::cuda
