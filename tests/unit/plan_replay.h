// Runs plans as kernels/abi/plan.h defines them, with ranges of positions in place of numbers.
// It holds them to what a backend relies on, and to none of the planner's heuristics.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "attnd/runtime/plan/planner.h"

namespace attnd::testing {

// How a query's output came about. Equal derivations do the same arithmetic in the same order.
struct Derivation {
  std::vector<std::pair<uint32_t, uint32_t>> pieces;  // the positions that it sees of each, as they were folded

  bool operator==(const Derivation&) const = default;
};

// By step, and then in the order of the step's `out`: [token][query head].
using Derivations = std::vector<std::vector<Derivation>>;

// Throws std::logic_error, naming the rule, unless the plans do each part of the steps' work exactly once.
Derivations replay(std::span<const StepShape* const> steps, std::span<const Plan> plans, const PlannerConfig& config);

// The page at `entry` of the item's table, as a backend finds it. Throws std::logic_error if it is outside the plan.
PageId page_at(const Plan& plan, const abi::Item& item, uint32_t entry);

}  // namespace attnd::testing
