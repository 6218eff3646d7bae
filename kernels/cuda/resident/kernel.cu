// The resident kernel: a block on every SM, whose warps each keep one role for as long as it runs.
//
//   ring -> poller -> relay -> dispatcher -> tasks -> loader -> tiles -> (widener) -> consumers -> retirer -> ring
//                           -> stagers -> stage ----------------------------------------^
//
// It is compiled once for each ATTND_CACHE and ATTND_DIM, and once more with ATTND_TIMELINE.
#include "attnd/kernels/cuda/attention/roles/consumer.cuh"
#include "attnd/kernels/cuda/attention/roles/loader.cuh"
#include "attnd/kernels/cuda/attention/roles/widener.cuh"
#include "attnd/kernels/cuda/resident/dispatcher.cuh"
#include "attnd/kernels/cuda/resident/input_stager.cuh"
#include "attnd/kernels/cuda/resident/poller.cuh"
#include "attnd/kernels/cuda/resident/retirer.cuh"

namespace attnd::cuda {

template <typename V>
__global__ void __launch_bounds__(V::kThreads, 1) resident(const __grid_constant__ Launch launch) {
  static_assert(sizeof(Shared<V>) <= 227 * 1024);
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<V>*>(memory);
  // Lets the compiler fold the pool's strides.
  __builtin_assume(launch.layout.dtype == V::kCache && abi::padded(launch.layout.head_dim) == V::kDim);

  if (threadIdx.x == 0) {
    shared.init();
    show_shared_to_async_proxy();
  }
  __syncthreads();

  // The roles never join again, or ptxas would serialise wgmma.
  const uint32_t group = warpgroup();
  if (group == 0) {
    shrink_registers_to<V::kProducerRegisters>();
    // A warp shares its scheduler with those of the same number, and in decode the consumers' first is the busiest.
    switch (uniform(warp())) {
      case 0: run_retirer<V>(launch, shared.queue); break;
      case 1: Dispatcher<V>(launch, shared).run(); break;
      case 2: run_loader(launch, shared); break;
      default:
        if (blockIdx.x != 0) {
          run_input_stager(launch);
        } else {
          launch.is_single ? run_watchdog(launch) : run_poller(launch);
        }
    }
  } else if (group <= kConsumers) {
    grow_registers_to<V::kConsumerRegisters>();
    run_consumer(launch, shared, Consumer{group - 1});
  } else if constexpr (V::kWidens) {
    shrink_registers_to<V::kWidenerRegisters>();
    run_widener(shared);
  }
}

template <DType kCache, uint32_t kDim, bool kKeepsTimeline>
Kernel kernel_for() {
  using V = Variant<kCache, kDim, kKeepsTimeline>;
  return {reinterpret_cast<const void*>(resident<V>), V::kThreads, sizeof(Shared<V>), V::kTileTokens};
}

template Kernel kernel_for<DType::ATTND_CACHE, ATTND_DIM, ATTND_TIMELINE>();

}  // namespace attnd::cuda
