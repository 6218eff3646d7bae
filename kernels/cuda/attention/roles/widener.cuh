// The widener: a warpgroup that turns FP8 tiles into swizzled f16 ones. Two warps take the keys, and two the values.
#pragma once

#include "attnd/kernels/cuda/attention/block/shared.cuh"
#include "attnd/kernels/cuda/attention/ops/formats.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

// A thread reads 8 bytes and writes a chunk, so that neither meets a bank conflict.
template <typename V>
ATTND_DEVICE void widen_tile(const std::byte* from, std::byte* to) {
  constexpr uint32_t kThreads = kWidenerWarpsASide * kLanes;
  constexpr uint32_t kChunks = V::kOperandVectorBytes / kChunkBytes;
  constexpr uint32_t kLoads = V::kKeyDim == 256 ? 2 : 8;  // in flight, as far as the registers go
  const uint32_t thread = thread_in_block() % kThreads;
  const auto* narrow = reinterpret_cast<const uint2*>(from) + thread;

#pragma unroll
  for (uint32_t first = 0; first < V::kTileTokens * kChunks / kThreads; first += kLoads) {
    uint2 bits[kLoads];
#pragma unroll
    for (uint32_t i = 0; i < kLoads; ++i) bits[i] = narrow[(first + i) * kThreads];
#pragma unroll
    for (uint32_t i = 0; i < kLoads; ++i) {
      const uint32_t row = (first + i) * kThreads / kChunks;
      const uint32_t offset =
          row / 8 * 8 * V::kOperandVectorBytes +
          abi::swizzled_offset(row % 8 + thread / kChunks, thread % kChunks * kChunkBytes, V::kOperandVectorBytes);
      const uint2 low = fp8_to_f16(bits[i].x);
      const uint2 high = fp8_to_f16(bits[i].y);
      *reinterpret_cast<uint4*>(in_shared(to, offset)) = {low.x, low.y, high.x, high.y};
    }
  }
}

template <typename V>
ATTND_DEVICE void run_widener(Shared<V>& shared) {
  const uint32_t side = warp() / kWidenerWarpsASide;
  TileReader narrow(shared.fp8(side));
  TileWriter wide(side == abi::kKey ? shared.keys() : shared.values());
  shared.queue.read([&](Task& task) {
    if (!task.loads_tiles<V>()) return;
    for (uint32_t left = tiles_of<V>(task.item); left > 0; --left) {
      const std::byte* from = narrow.acquire(kBoth);
      const TileToFill to = wide.acquire(task.owner);
      widen_tile<V>(from, to.bytes);
      show_shared_to_async_proxy();
      to.full.arrive_as_warp();
      narrow.release(kReleases / kWidenerWarpsASide);
    }
  });
}

}  // namespace attnd::cuda
