// Where an Attention plans and runs. Failures are thrown as std::runtime_error.
#pragma once

#include <memory>

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/views.h"
#include "attnd/kernels/memory.h"
#include "attnd/runtime/plan/parallel/rows.h"

namespace attnd::ops {

class Device {
 public:
  explicit Device(const parallel::Limits& limits) : limits_(limits) {}
  virtual ~Device() = default;

  const parallel::Limits& limits() const { return limits_; }

  virtual void plan(const parallel::Tables& tables, CudaStream stream) = 0;
  virtual void run(const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache, CudaStream stream) = 0;
  // Waits for the stream, and returns the first fault since the last time.
  virtual abi::Fault take_fault(CudaStream stream) = 0;

 private:
  parallel::Limits limits_;
};

// Both fill in the limits' blocks and tiles, and start with a plan of no rows.
std::unique_ptr<Device> make_cpu_device(const abi::PoolLayout& layout, parallel::Limits limits);
std::unique_ptr<Device> make_cuda_device(int gpu, const abi::PoolLayout& layout, parallel::Limits limits);

}  // namespace attnd::ops
