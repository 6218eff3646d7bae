// What the host hands to the resident kernel.
#pragma once

#include <cstdint>

#include "attnd/kernels/abi/ring.h"
#include "attnd/kernels/cuda/attention/context.h"

namespace attnd::cuda {

// The ring's counterpart in device memory, which outlasts a launch. One warp polls the host, and the blocks poll this.
struct Relay {
  struct alignas(128) Arrivals {
    uint64_t count;  // of blocks that have finished a command in this slot, over all its commands
  };

  abi::Slot slots[abi::kCommandSlots];
  Arrivals arrivals[abi::kCommandSlots];
  Tickets tickets[abi::kCommandSlots];
  alignas(128) uint64_t first_command;  // of the next launch
  uint64_t parks;
  uint64_t idle_before;  // the poller found the ring empty, with every command before this one complete
  alignas(128) abi::LookAhead look_ahead;
  uint64_t wide_vectors;

  // For launches of one command.
  OfferBoard board;
  uint32_t watchdogs;  // that have started in this one
};

// A slot's count of arrivals once this command is complete.
constexpr uint64_t arrivals_after(uint64_t command, uint32_t blocks) {
  return (command / abi::kCommandSlots + 1) * blocks;
}

struct Launch : Context {
  abi::Ring* ring;
  Relay* relay;
  uint64_t park_after_ns;
  uint64_t number;  // from 1: `parks` reaches this when the launch leaves

  // A kernel that parks at once is launched for each command, and reads no ring. Its blocks need not all run at once.
  bool is_single;
  struct {
    uint64_t number;
    abi::Command command;
  } single;
};

// It takes a Launch. Each is compiled on its own, from kernel.cu. kDim is the width of a key.
template <DType kCache, bool kPacked, uint32_t kDim, bool kKeepsTimeline = false>
Kernel kernel_for();

}  // namespace attnd::cuda
