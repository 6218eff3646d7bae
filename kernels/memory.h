#pragma once

#include <cstdint>

namespace attnd {

// Where a tensor lies. To the CPU backend all three are ordinary memory.
enum class Memory : uint8_t {
  kHost,    // any memory of this process
  kMapped,  // pinned host memory, which the GPU reads and writes across PCIe
  kDevice,  // the GPU's own
};

// A cudaStream_t.
using CudaStream = void*;

}  // namespace attnd
