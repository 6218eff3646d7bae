// Finds the rows of a step that start with the same pages, which then need to be read only once.
#pragma once

#include <vector>

#include "attnd/runtime/plan/planner_config.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

// Rows with a common prefix, as many as have an item's worth of queries.
struct PrefixTree {
  // Positions that a run of the rows read together. A row's last branch is its own.
  struct Branch {
    uint32_t first_row;
    uint32_t rows;
    uint32_t begin;
    uint32_t end;
  };

  std::vector<const RowShape*> rows;
  std::vector<KvSplit> splits;   // by row
  std::vector<Branch> branches;  // the first is of all the rows, and each row's are in the order of their positions
  uint32_t depth = 0;            // the most branches that a row has
};

// A row is in one prefix tree or in none. The cost is that of sorting the rows by their pages.
std::vector<PrefixTree> find_shared_prefixes(const StepShape& step, const PlannerConfig& config);

}  // namespace attnd
