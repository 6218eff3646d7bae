// Assembles plans from items that the planner has given to blocks: their chains, page tables, scratch and merges.
#pragma once

#include <span>
#include <vector>

#include "attnd/runtime/plan/load_balance.h"
#include "attnd/runtime/plan/plan.h"
#include "attnd/runtime/plan/shape.h"

namespace attnd {

class PlanBuilder {
 public:
  PlanBuilder(abi::Geometry geometry, std::vector<Plan>& finished);

  // Adds the row's table to the plan's, and returns the item with the row's fields.
  abi::Item in_row(abi::Item item, const RowShape& row);
  // Returns the `table` of an item that needs these two pages.
  uint32_t table_for(PageCopy copy);
  // Returns the `members` of an item that these rows share.
  uint32_t table_for(std::span<const RowShape* const> rows);

  void add(uint32_t block, const abi::Item& item);
  // Gives scratch to the assigned parts that make up some queries' results, and later adds the merges that join them.
  // The first part has all the queries, and each query's parts are in the order of their positions.
  void join(std::span<Part> parts);
  // Adds the pieces of a part that has been joined.
  void add(const Part& part);

  // Whether the plan should end here, so that it fits the arena with the items that are yet to be added.
  bool is_full(size_t items_to_come = 0) const;

  // Ends the plan, if it has any item, and starts the next.
  void finish();

 private:
  void start();
  void add_merges();
  bool is_idle(uint32_t block) const { return plan_.items[block].op == abi::Op::kNothing; }

  abi::Geometry geometry_;
  std::vector<Plan>& finished_;

  Plan plan_;
  std::vector<uint32_t> last_items_;  // by block
  std::vector<abi::Item> merges_;     // one for each run of queries with as many pieces
  uint32_t partials_ = 0;
};

}  // namespace attnd
