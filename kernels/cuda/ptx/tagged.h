#pragma once

#include <cstdint>

namespace attnd::cuda {

// Data that shows by itself which command wrote it, and so needs no fence.
struct alignas(16) Tagged {
  uint64_t bits;
  uint64_t tag;
};

}  // namespace attnd::cuda
