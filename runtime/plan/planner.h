// Pure functions from shapes to plans. Each returns the plans of one or more commands, to be run in order.
#pragma once

#include <span>
#include <vector>

#include "attnd/kernels/abi/page.h"
#include "attnd/runtime/plan/plan.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

// No step may write a page that another touches.
std::vector<Plan> plan_steps(std::span<const StepShape* const> steps, const PlannerConfig& config);

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config);

}  // namespace attnd
