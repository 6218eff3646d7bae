#include "attnd/kernels/cuda/launched/launcher.h"
#include "attnd/runtime/launch/device.h"
#include "attnd/runtime/launch/plan_kernel.h"
#include "attnd/runtime/plan/parallel/workspace.h"

namespace attnd::ops {
namespace {

using cuda::allocate_on_device;
using cuda::check;
using cuda::GpuScope;
using cuda::OnDevice;

class CudaDevice final : public Device {
 public:
  CudaDevice(int gpu, const abi::PoolLayout& layout, const parallel::Limits& limits, cudaStream_t setup)
      : Device(limits),
        gpu_(gpu),
        workspace_(allocate_on_device<std::byte>(parallel::Workspace::bytes(limits, limits.rows), "planning")),
        parts_(allocate_on_device<std::byte>(parallel::bytes_of_parts(limits.parts()), "planning")),
        plan_(allocate_on_device<std::byte>(limits.plan_bytes(), "the plan")),
        fault_(allocate_on_device<abi::Fault>(1, "the plan")),
        launcher_(layout, {limits.blocks, 1U << limits.tile_shift}, limits.partials(), header(), fault_.get(), setup) {
    for (const bool is_small : {false, true}) {
      check(cudaFuncSetAttribute(plan_kernel(is_small), cudaFuncAttributeMaxDynamicSharedMemorySize, kPlanSharedBytes),
            "load the planner");
    }
    clear_fault(setup);
    plan({}, setup);
    check(cudaStreamSynchronize(setup), "set up the GPU");
  }

  void plan(const parallel::Tables& tables, CudaStream stream) override {
    const GpuScope scope(gpu_);
    const bool is_small = parallel::Workspace::bytes(limits(), tables.rows) <= kPlanSharedBytes;
    PlanLaunch launch{limits(), tables, workspace_.get(), parts_.get(), header(), fault_.get()};
    void* arguments[] = {&launch};
    check(cudaLaunchKernel(plan_kernel(is_small), 1, plan_threads(tables.rows), arguments,
                           is_small ? kPlanSharedBytes : 0, static_cast<cudaStream_t>(stream)),
          "launch the planner");
  }

  void run(const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache, CudaStream stream) override {
    const GpuScope scope(gpu_);
    launcher_.run(views, step, cache, static_cast<cudaStream_t>(stream));
  }

  abi::Fault take_fault(CudaStream any_stream) override {
    const GpuScope scope(gpu_);
    auto* stream = static_cast<cudaStream_t>(any_stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream, &capture), "use the stream");
    if (capture != cudaStreamCaptureStatusNone)
      throw std::runtime_error("check waits, so it cannot be captured in a CUDA graph");

    abi::Fault fault = {};
    check(cudaMemcpyAsync(&fault, fault_.get(), sizeof fault, cudaMemcpyDeviceToHost, stream), "finish the step");
    clear_fault(stream);
    check(cudaStreamSynchronize(stream), "finish the step");
    return fault;
  }

 private:
  abi::PlanHeader* header() const { return reinterpret_cast<abi::PlanHeader*>(plan_.get()); }

  void clear_fault(cudaStream_t stream) {
    check(cudaMemsetAsync(fault_.get(), 0, sizeof(abi::Fault), stream), "clear GPU memory");
  }

  const int gpu_;
  OnDevice<std::byte> workspace_;
  OnDevice<std::byte> parts_;
  OnDevice<std::byte> plan_;
  OnDevice<abi::Fault> fault_;
  cuda::Launcher launcher_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int gpu, const abi::PoolLayout& layout, parallel::Limits limits) {
  const abi::Geometry geometry = cuda::Launcher::geometry(gpu, layout);
  limits.blocks = geometry.blocks;
  limits.tile_shift = std::countr_zero(geometry.tile_tokens);
  const GpuScope scope(gpu);
  return std::make_unique<CudaDevice>(gpu, layout, limits, cuda::make_stream().get());
}

}  // namespace attnd::ops
