// Stands in for the CUDA device in a build without nvcc.
#include <stdexcept>

#include "attnd/kernels/backend.h"
#include "attnd/runtime/launch/device.h"

namespace attnd::ops {

std::unique_ptr<Device> make_cuda_device(int /*gpu*/, const abi::PoolLayout& /*layout*/, parallel::Limits /*limits*/) {
  throw std::runtime_error(kNoCudaBackend);
}

}  // namespace attnd::ops
