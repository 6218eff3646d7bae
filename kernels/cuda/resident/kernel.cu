// The resident kernel: a block on every SM, which follows the ring.
//
//   ring -> poller -> relay -> dispatcher -> tasks -> loader -> tiles -> (widener) -> consumers -> retirer -> ring
//                           -> stagers -> stage ----------------------------------------^
//
// It is compiled once for each ATTND_CACHE, ATTND_PACKED and ATTND_DIM, and once more with ATTND_TIMELINE.
#include "attnd/kernels/cuda/attention/roles/block.cuh"
#include "attnd/kernels/cuda/resident/dispatcher.cuh"
#include "attnd/kernels/cuda/resident/input_stager.cuh"
#include "attnd/kernels/cuda/resident/poller.cuh"
#include "attnd/kernels/cuda/resident/retirer.cuh"

namespace attnd::cuda {

template <typename V>
__global__ void __launch_bounds__(V::kThreads, 1) resident(const __grid_constant__ Launch launch) {
  run_block<V>(
      launch, [](Shared<V>&) {}, [&](Shared<V>& shared) { Dispatcher<V>(launch, shared).run(); },
      [&](Shared<V>& shared) { run_retirer<V>(launch, shared.queue); },
      [&](Shared<V>&) {
        if (launch.is_single) return run_watchdog(launch);
        blockIdx.x == 0 ? run_poller(launch) : run_input_stager(launch);
      });
}

template <DType kCache, bool kPacked, uint32_t kDim, bool kKeepsTimeline>
Kernel kernel_for() {
  using V = Variant<kCache, kPacked, kDim, kKeepsTimeline>;
  return {reinterpret_cast<const void*>(resident<V>), V::kThreads, sizeof(Shared<V>), V::kTileTokens};
}

template Kernel kernel_for<DType::ATTND_CACHE, ATTND_PACKED, ATTND_DIM, ATTND_TIMELINE>();

}  // namespace attnd::cuda
