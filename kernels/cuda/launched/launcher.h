// The host's side of the launched kernel: its scratch, and a launch. Calls must be within a GpuScope of its GPU.
#pragma once

#include "attnd/kernels/cuda/launched/launch.h"
#include "attnd/kernels/cuda/resources.h"

namespace attnd::cuda {

class Launcher {
 public:
  static abi::Geometry geometry(int gpu, const abi::PoolLayout& layout);

  // The layout gives only the sizes of a page. The plan and the fault must outlive it.
  Launcher(const abi::PoolLayout& layout, abi::Geometry geometry, uint32_t partials, abi::PlanHeader* plan,
           abi::Fault* fault, cudaStream_t stream);

  void run(const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache, cudaStream_t stream) const;

 private:
  bool describe(const abi::Views& views, abi::Side side, DType cache, TensorMap& map) const;

  OnDevice<float> sums_;
  OnDevice<Denominator> denominators_;
  OnDevice<float> folds_;
  OnDevice<Counters> counters_;
  void* encode_map_ = nullptr;  // the driver's cuTensorMapEncodeTiled
  ViewLaunch blank_ = {};
};

}  // namespace attnd::cuda
