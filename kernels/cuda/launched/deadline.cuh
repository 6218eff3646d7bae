// The way out of the launched kernel's spins, which never end if two runs of one plan overlap.
#pragma once

#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

class Deadline {
 public:
  // Ends the kernel with an error once about a minute has passed.
  ATTND_DEVICE void check() const {
    if (uniform(seconds() - start_) > kSeconds) __trap();
  }

 private:
  static constexpr uint32_t kSeconds = 60;

  static ATTND_DEVICE uint32_t seconds() { return nanoseconds() >> 30; }

  uint32_t start_ = seconds();
};

}  // namespace attnd::cuda
