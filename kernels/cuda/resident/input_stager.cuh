// The input stagers: a warp in each block but the poller's. Together they bring a step's inputs from the host to the
// stage, so that each byte crosses PCIe once, and does so while the blocks are still finding out what their items are.
#pragma once

#include "attnd/kernels/cuda/resident/relay_reader.cuh"

namespace attnd::cuda {

// A word has the same stager in every command, so one that is late cannot overwrite a newer command's.
ATTND_DEVICE void stage_inputs(const Launch& launch, const RelayReader& command) {
  const uint32_t tokens = ATTND_FIELD(command, step.staged_tokens);
  if (tokens == 0) return;
  const auto* q = static_cast<const uint64_t*>(ATTND_FIELD(command, step.q));
  const auto* k = static_cast<const uint64_t*>(ATTND_FIELD(command, step.k));
  const auto* v = static_cast<const uint64_t*>(ATTND_FIELD(command, step.v));
  const uint32_t entries = tokens * launch.layout.kv_heads;
  const uint32_t element_bytes = size_of(ATTND_FIELD(command, step.input_dtype));
  const auto words_of = [&](abi::Side side) -> uint32_t {
    return entries * (launch.layout.dim(side) * element_bytes / sizeof(*q));
  };
  const uint32_t q_words = words_of(abi::kKey) * ATTND_FIELD(command, step.group);
  const uint32_t k_words = k != nullptr ? words_of(abi::kKey) : 0;
  const uint32_t v_words = v != nullptr ? words_of(abi::kValue) : 0;
  Stage& stage = launch.scratch.stages[command.number() % abi::kCommandSlots];
  const uint64_t tag = command.number() + 1;

  // The three advance together, as the first rows are needed first. q has the most, and goes the fastest.
  constexpr uint32_t kQLoads = 4;
  const uint32_t stride = (gridDim.x - 1) * kLanes;
  const uint32_t own = (blockIdx.x - 1) * kLanes + lane();
  for (uint32_t in_q = own, in_k = own; in_q < q_words || in_k < k_words; in_q += kQLoads * stride, in_k += stride) {
    const auto for_each_word = [&](auto visit) {
#pragma unroll
      for (uint32_t i = 0, word = in_q; i < kQLoads; ++i, word += stride) {
        if (word < q_words) visit(i, q[word], stage.q[word]);
      }
      if (in_k < k_words) visit(kQLoads, k[in_k], stage.k[in_k]);
      if (in_k < v_words) visit(kQLoads + 1, v[in_k], stage.v[in_k]);
    };
    uint64_t bits[kQLoads + 2];
    for_each_word([&](uint32_t i, const uint64_t& from, Tagged&) { bits[i] = __ldcg(&from); });
    for_each_word([&](uint32_t i, const uint64_t&, Tagged& to) { store_relaxed_gpu(to, {bits[i], tag}); });
  }
  __syncwarp();
}

ATTND_DEVICE void run_input_stager(const Launch& launch) {
  for (RelayReader command(launch); command.await([] {}); command.move_on()) stage_inputs(launch, command);
}

}  // namespace attnd::cuda
