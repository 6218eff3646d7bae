// Runs a plan on a caller's pool, as the launched CUDA kernel does, and returns when it is done.
#pragma once

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/view_plan.h"
#include "attnd/kernels/abi/views.h"
#include "attnd/kernels/cpu/host.h"

namespace attnd::cpu {

class Launcher {
 public:
  static abi::Geometry geometry(const abi::PoolLayout& layout);

  // The layout gives only the sizes of a page.
  Launcher(const abi::PoolLayout& layout, uint32_t blocks, uint32_t partials);

  void run(const abi::PlanHeader& plan, const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache);

 private:
  abi::PoolLayout layout_;
  uint32_t blocks_;
  Mapping partials_;
  Mapping workspaces_;  // by block
};

}  // namespace attnd::cpu
