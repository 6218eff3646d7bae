// Stands in for the CUDA backend in a build without nvcc.
#include <stdexcept>

#include "attnd/kernels/backend.h"

namespace attnd {

uint64_t free_gpu_memory(int /*gpu*/) { throw std::runtime_error(kNoCudaBackend); }

std::unique_ptr<Backend> make_cuda_backend(const BackendConfig& /*config*/) {
  throw std::runtime_error(kNoCudaBackend);
}

}  // namespace attnd
