#include "attnd/runtime/launch/block_team.cuh"
#include "attnd/runtime/launch/plan_kernel.h"
#include "attnd/runtime/plan/parallel/view_planner.h"

namespace attnd::ops {

template <bool kWorkspaceIsShared>
__global__ void __launch_bounds__(kMostPlanThreads, 1) plan_step(const __grid_constant__ PlanLaunch launch) {
  extern __shared__ __align__(16) std::byte shared[];
  const parallel::Memory memory =
      kWorkspaceIsShared
          ? parallel::Memory{shared, kPlanSharedBytes, launch.parts}
          : parallel::Memory{launch.workspace, parallel::Workspace::bytes(launch.limits, launch.tables.rows),
                             launch.parts};
  parallel::make_plan<BlockTeam>(launch.limits, launch.tables, memory, *launch.plan, *launch.fault);
}

const void* plan_kernel(bool workspace_is_shared) {
  return reinterpret_cast<const void*>(workspace_is_shared ? plan_step<true> : plan_step<false>);
}

}  // namespace attnd::ops
