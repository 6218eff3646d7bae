// Assembles plans from items that have been given to blocks: their chains, page tables and words.
#pragma once

#include <span>
#include <vector>

#include "attnd/runtime/plan/plan.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

// A plan ends at about this size, which leaves room in the arena for one row's table: that may take half of it.
constexpr size_t kPlanBytes = abi::kArenaBytes / 4;

class PlanBuilder {
 public:
  PlanBuilder(const PlannerConfig& config, std::vector<Plan>& finished);

  // Each returns where it has put them, counting from 0 in each plan. That is an item's `table`, `members` or `nodes`.
  uint32_t add_table(const TableRange& table);
  uint32_t add_words(std::span<const std::byte> words);

  void add(uint32_t block, abi::Item item);

  bool is_full() const { return plan_.bytes() >= kPlanBytes; }
  // Ends the plan, if it has any item, and starts the next.
  void finish();

 private:
  void start();

  abi::Geometry geometry_;
  uint8_t layer_group_;
  std::vector<Plan>& finished_;

  Plan plan_;
  std::vector<uint32_t> last_items_;  // by block
};

}  // namespace attnd
