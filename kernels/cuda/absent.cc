// Stands in for the CUDA backend in a build without nvcc.
#include <stdexcept>

#include "attnd/kernels/backend.h"

namespace attnd {

constexpr const char* kAbsent = "this build has no CUDA backend, as it was made without nvcc";

uint64_t free_gpu_memory() { throw std::runtime_error(kAbsent); }

std::unique_ptr<Backend> make_cuda_backend(const BackendConfig& /*config*/) { throw std::runtime_error(kAbsent); }

}  // namespace attnd
