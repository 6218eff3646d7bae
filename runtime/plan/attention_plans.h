// Takes the engine's steps to the parallel planner, and its results to the plans of one or more commands.
#pragma once

#include <span>

#include "attnd/runtime/plan/plan_builder.h"

namespace attnd {

void plan_attention(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder);

}  // namespace attnd
