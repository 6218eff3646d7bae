// What the host hands to the launched kernel.
#pragma once

#include "attnd/kernels/abi/view_plan.h"
#include "attnd/kernels/cuda/attention/context.h"

namespace attnd::cuda {

// The tasks that each block starts with, and the partial results that they use, after the plan's.
constexpr uint32_t kDryRuns = 2;
constexpr uint32_t kDryRunPartials = 2;

// How a launch's blocks keep track of each other. They are zeros between launches, except for the throttles' tickets.
struct Counters {
  OfferBoard board;
  alignas(128) uint64_t append_turns;
  alignas(128) uint64_t appended;      // items
  alignas(128) uint64_t past_appends;  // blocks
  Tickets tickets;
};

// The arena holds an abi::PlanHeader, and its plan.
struct ViewLaunch : ViewContext {
  abi::StepArgs step;  // of its tensors, it tells only which there are
  uint32_t planned_partials;
  Counters* counters;
  abi::Fault* fault;
};

// It takes a ViewLaunch. Each is compiled on its own, from kernel.cu. kDim is the width of a key.
template <DType kCache, bool kPacked, uint32_t kDim>
Kernel launched_kernel_for();

}  // namespace attnd::cuda
