// The parallel planner as a kernel of one block.
#pragma once

#include "attnd/runtime/plan/parallel/rows.h"

namespace attnd::ops {

constexpr uint32_t kMostPlanThreads = 1024;
// Every warp runs the code between the phases, which for a few rows is most of the work.
constexpr uint32_t plan_threads(uint32_t rows) { return rows <= 8 ? 256 : kMostPlanThreads; }
constexpr uint32_t kPlanSharedBytes = 192 << 10;

struct PlanLaunch {
  parallel::Limits limits;
  parallel::Tables tables;
  std::byte* workspace;  // for more rows than shared memory has room for
  std::byte* parts;      // likewise
  abi::PlanHeader* plan;
  abi::Fault* fault;
};

// It takes a PlanLaunch.
const void* plan_kernel(bool workspace_is_shared);

}  // namespace attnd::ops
