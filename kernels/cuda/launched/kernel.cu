// The launched kernel: one run of a plan on a caller's pool, with the resident kernel's loader and consumers.
//
// It is compiled once for each ATTND_CACHE, ATTND_PACKED and ATTND_DIM.
#include "attnd/kernels/cuda/attention/roles/block.cuh"
#include "attnd/kernels/cuda/launched/dispatcher.cuh"

namespace attnd::cuda {

ATTND_DEVICE void retire_tasks(TaskQueue& queue) {
  queue.watch([&](Task& task) {
    for (const Deadline deadline; !__all_sync(kAllLanes, task.done.try_wait(task.parity));) deadline.check();
    task.vacant.arrive_as_warp();
  });
}

// Reports what is wrong with the step, and gives their results to the tokens that no item has.
ATTND_DEVICE void finish_unplanned(const ViewLaunch& launch) {
  const abi::Views& views = launch.views;
  const auto& plan = *reinterpret_cast<const abi::PlanHeader*>(launch.arena);
  if (launch.has_maps && lane() < launch.layout.sides()) prefetch_map(&launch.maps[lane()]);
  const abi::Fault fault = abi::fault_of(plan, views.tokens, views.pages);
  const bool reports = blockIdx.x == 0 && lane() == 0 && fault.kind != abi::Fault::kNothing;
  if (reports && launch.fault->kind == abi::Fault::kNothing) *launch.fault = fault;

  const bool is_void = plan.tokens > views.tokens;
  const uint32_t first = is_void ? 0 : plan.tokens * views.out.heads;
  for (uint32_t index = first + blockIdx.x; index < views.tokens * views.out.heads; index += gridDim.x) {
    fill_output(launch, index, is_void ? kNaNBits : kZeroBits);
  }
}

template <typename V>
__global__ void __launch_bounds__(V::kThreads, 1) launched(const __grid_constant__ ViewLaunch launch) {
  run_block<V>(
      launch, [&](Shared<V>& shared) { post_dry_runs<V>(launch, shared.queue); },
      [&](Shared<V>& shared) { PlanDispatcher<V>(launch, shared.queue).run(); },
      [&](Shared<V>& shared) { retire_tasks(shared.queue); }, [&](Shared<V>&) { finish_unplanned(launch); });
}

template <DType kCache, bool kPacked, uint32_t kDim>
Kernel launched_kernel_for() {
  using V = Variant<kCache, kPacked, kDim, /*kWithTimeline=*/false, /*kWithViews=*/true>;
  return {reinterpret_cast<const void*>(launched<V>), V::kThreads, sizeof(Shared<V>), V::kTileTokens};
}

template Kernel launched_kernel_for<DType::ATTND_CACHE, ATTND_PACKED, ATTND_DIM>();

}  // namespace attnd::cuda
