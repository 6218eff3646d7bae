// A consumer: a warpgroup that runs the items themselves.
#pragma once

#include "attnd/kernels/cuda/attention/ops/attend.cuh"
#include "attnd/kernels/cuda/attention/ops/cache.cuh"
#include "attnd/kernels/cuda/attention/ops/copies.cuh"
#include "attnd/kernels/cuda/attention/ops/fill.cuh"
#include "attnd/kernels/cuda/attention/ops/merge.cuh"
#include "attnd/kernels/cuda/attention/ops/verbatim_append.cuh"

namespace attnd::cuda {

template <typename V>
ATTND_DEVICE void run_consumer(const Context& context, Shared<V>& shared, const Consumer consumer) {
  TileReader keys(shared.keys());
  TileReader values(shared.values());
  if (consumer.number == 1) consumer.pass_turn();
  if (V::kSplitsColumns && consumer.number == 1) Handoff<V>::empty();

  shared.queue.read([&](Task & task) __attribute__((always_inline)) {  // a call would serialise wgmma
    const Owner owner = uniform(task.owner);
    const bool is_own = owner == consumer.number || owner == kBoth;
    const auto op = static_cast<abi::Op>(uniform(static_cast<uint32_t>(task.item.op)));

    if (op == abi::Op::kAppend && is_own && is_verbatim<V>(context, task.step)) {
      append_verbatim<V>(context, task);
      return;
    }
    const bool appends = op == abi::Op::kAppend ? is_own : task.item.appends && task.appender == consumer.number;
    if (appends) {
      append<V>(context, task);
      if (task.item.appends) task.appended.arrive_as_warp();
    }

    switch (is_own ? op : abi::Op::kNothing) {
      case abi::Op::kAttend: attend<V>(context, task, consumer, shared, keys, values); break;
      case abi::Op::kMerge: merge<V>(context, task, consumer); break;
      case abi::Op::kCopyPage:
        if constexpr (!V::kOnViews) copy_page<V>(context, task);
        break;
      case abi::Op::kCopySlots:
        if constexpr (!V::kOnViews) copy_slots<V>(context, task);
        break;
      case abi::Op::kUpload:
        if constexpr (!V::kOnViews) upload(context, task);
        break;
      case abi::Op::kZero:
      case abi::Op::kPoison:
        if constexpr (V::kOnViews) fill<V>(context, task);
        break;
      default: break;
    }

    if (appends) show_global_to_async_proxy();
    const bool reads = appends ? task.step.k_rd != nullptr : is_own && op == abi::Op::kRead;
    if (!V::kOnViews && reads) read_back<V>(context, task);
  });
}

}  // namespace attnd::cuda
