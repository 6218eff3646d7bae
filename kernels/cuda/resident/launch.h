// What the host hands to the kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/abi/ring.h"
#include "attnd/kernels/abi/timeline.h"

namespace attnd::cuda {

// The ring's counterpart in device memory, which outlasts a launch. One warp polls the host, and the blocks poll this.
struct Relay {
  struct alignas(128) Arrivals {
    uint64_t count;  // of blocks that have finished a command in this slot, over all its commands
  };

  struct alignas(128) Tickets {
    uint32_t count;  // that the throttles have drawn in the slot's command
  };

  abi::Slot slots[abi::kCommandSlots];
  Arrivals arrivals[abi::kCommandSlots];
  Tickets tickets[abi::kCommandSlots];
  alignas(128) uint64_t first_command;  // of the next launch
  uint64_t parks;
  uint64_t idle_before;  // the poller found the ring empty, with every command before this one complete
  alignas(128) abi::LookAhead look_ahead;
};

// A slot's count of arrivals once this command is complete.
constexpr uint64_t arrivals_after(uint64_t command, uint32_t blocks) {
  return (command / abi::kCommandSlots + 1) * blocks;
}

// A softmax's denominator is sum * 2^top. The two stay apart because top + log2(sum) forgets the sum once top is huge.
struct alignas(8) Denominator {
  float top;
  float sum;
};

// Data that shows by itself which command wrote it, and so needs no fence.
struct alignas(16) Tagged {
  uint64_t bits;
  uint64_t tag;
};

// A copy of a step's inputs, for those that lie in host memory. The tag is the command's number plus one. A flag behind
// the copy would need a fence, and with K and V streaming a fence takes 4 µs.
struct Stage {
  Tagged q[abi::kMostStagedQBytes / sizeof(Tagged::bits)];
  Tagged k[abi::kMostStagedKBytes / sizeof(Tagged::bits)];
  Tagged v[abi::kMostStagedKBytes / sizeof(Tagged::bits)];
};

// Every word of a partial result is this until it is written, and again once it is merged. So it too needs no flag and
// no fence. Arithmetic never gives this NaN.
constexpr uint32_t kUnwritten = ~0U;

// Each array is indexed by ring slot, and then as the plan says.
struct Scratch {
  // By partial result.
  float* means;  // a padded head dim each
  Denominator* denominators;

  Stage* stages;
};

struct Launch {
  abi::PoolLayout layout;
  abi::Geometry geometry;
  std::byte* pool;
  std::byte* arena;
  const std::byte* host_arena;
  abi::Ring* ring;
  Relay* relay;
  Scratch scratch;
  uint64_t* timeline;  // by abi::Moment; null unless the kernel keeps one
  uint64_t park_after_ns;
  uint64_t number;  // from 1: `parks` reaches this when the launch leaves

  // A kernel that parks at once is launched for each command, and reads no ring.
  bool is_single;
  struct {
    uint64_t number;
    abi::Command command;
  } single;
};

struct Kernel {
  const void* function;  // takes a Launch
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t tile_tokens;
};

// Each is compiled on its own, from kernel.cu. kDim is a padded head dim.
template <DType kCache, uint32_t kDim, bool kKeepsTimeline = false>
Kernel kernel_for();

}  // namespace attnd::cuda
