// A block, whose warps each keep one role for as long as it runs.
#pragma once

#include "attnd/kernels/cuda/attention/roles/consumer.cuh"
#include "attnd/kernels/cuda/attention/roles/loader.cuh"
#include "attnd/kernels/cuda/attention/roles/restorer.cuh"
#include "attnd/kernels/cuda/attention/roles/widener.cuh"

namespace attnd::cuda {

// The kernel brings the roles of three warps, each of which takes the block's Shared<V>: one that posts the tasks, one
// that frees their places, and one for whatever else it needs.
template <typename V, typename Prologue, typename Dispatcher, typename Retirer, typename Helper>
ATTND_DEVICE void run_block(const Context& context, Prologue prologue, Dispatcher dispatcher, Retirer retirer,
                            Helper helper) {
  static_assert(sizeof(Shared<V>) <= 227 * 1024);
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<V>*>(memory);

  if (threadIdx.x == 0) {
    shared.init();
    show_shared_to_async_proxy();
  }
  prologue(shared);
  __syncthreads();

  // The roles never join again, or ptxas would serialise wgmma.
  const uint32_t group = warpgroup();
  if (group == 0) {
    shrink_registers_to<V::kProducerRegisters>();
    // A warp shares its scheduler with those of the same number, and in decode the consumers' first is the busiest.
    switch (warp()) {
      case 0: retirer(shared); break;
      case 1: dispatcher(shared); break;
      case 2: run_loader(context, shared); break;
      default: helper(shared);
    }
  } else if (group <= kConsumers) {
    grow_registers_to<V::kConsumerRegisters>();
    run_consumer(context, shared, Consumer{group - 1});
  } else if constexpr (V::kWidens) {
    shrink_registers_to<V::kWidenerRegisters>();
    run_widener(shared);
  } else if constexpr (V::kPacked) {
    shrink_registers_to<V::kWidenerRegisters>();
    run_restorer(context, shared);
  }
}

}  // namespace attnd::cuda
