// Pure functions from shapes to plans. Each returns the plans of one or more commands, to be run in order.
#pragma once

#include <span>
#include <vector>

#include "attnd/kernels/abi/page.h"
#include "attnd/runtime/plan/plan.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

// The steps are all in the config's layer group, and none may write a page that another touches.
std::vector<Plan> plan_steps(std::span<const StepShape* const> steps, const PlannerConfig& config);

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config);
// Within one list, no copy may write a slot that a later one reads. Different lists share no slot.
std::vector<Plan> plan_copies(std::span<const std::vector<SlotCopy>> lists, const PlannerConfig& config);

// Does nothing, after all earlier commands and before all later ones. Tiles that were fetched ahead do not outlast it.
Plan plan_fence(const PlannerConfig& config);

}  // namespace attnd
