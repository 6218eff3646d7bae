#include "attnd/kernels/cpu/launcher.h"
#include "attnd/runtime/launch/device.h"
#include "attnd/runtime/plan/parallel/view_planner.h"

namespace attnd::ops {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const abi::PoolLayout& layout, const parallel::Limits& limits)
      : Device(limits),
        workspace_(parallel::Workspace::bytes(limits, limits.rows) + parallel::bytes_of_parts(limits.parts())),
        plan_(limits.plan_bytes()),
        launcher_(layout, limits.blocks, limits.partials()) {
    plan({}, nullptr);
  }

  void plan(const parallel::Tables& tables, CudaStream /*stream*/) override {
    parallel::make_plan<parallel::SerialTeam>(limits(), tables, {workspace_.at(), workspace_.bytes()},
                                              *plan_.at<abi::PlanHeader>(), fault_);
  }

  void run(const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache, CudaStream /*stream*/) override {
    const abi::PlanHeader& plan = *plan_.at<abi::PlanHeader>();
    if (fault_.kind == abi::Fault::kNothing) fault_ = abi::fault_of(plan, views.tokens, views.pages);
    launcher_.run(plan, views, step, cache);
  }

  abi::Fault take_fault(CudaStream /*stream*/) override { return std::exchange(fault_, {}); }

 private:
  cpu::Mapping workspace_;
  cpu::Mapping plan_;
  cpu::Launcher launcher_;
  abi::Fault fault_ = {};
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(const abi::PoolLayout& layout, parallel::Limits limits) {
  const abi::Geometry geometry = cpu::Launcher::geometry(layout);
  limits.blocks = geometry.blocks;
  limits.tile_shift = std::countr_zero(geometry.tile_tokens);
  return std::make_unique<CpuDevice>(layout, limits);
}

}  // namespace attnd::ops
