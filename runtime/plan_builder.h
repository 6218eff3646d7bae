// Assembles plans from items that the planner has given to blocks: their chains, page tables, scratch and merges.
#pragma once

#include <span>
#include <vector>

#include "attnd/runtime/plan.h"
#include "attnd/runtime/shape.h"

namespace attnd {

class PlanBuilder {
 public:
  // A share of an attend item's positions, and who takes it.
  struct Piece {
    uint32_t block;
    uint32_t begin;
    uint32_t end;
  };

  PlanBuilder(abi::Geometry geometry, std::vector<Plan>& finished);

  // Puts the row's pages in the plan, unless they were the last to go in, and returns the item with the row's fields.
  abi::Item in_row(abi::Item item, const RowShape& row);
  // Returns the `table` of an item that needs these two pages.
  uint32_t table_for(PageCopy copy);

  void add(uint32_t block, const abi::Item& item);
  // Adds an attend item in pieces, which leave partial results, and later the merges that join them.
  void add_split(abi::Item whole, std::span<const Piece> pieces);

  // Whether the plan should end here, so that it fits the arena with the items that are yet to be added.
  bool is_full(size_t items_to_come = 0) const;
  bool has_scratch_for(const abi::Item& whole, size_t pieces) const;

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
  std::vector<abi::Item> merges_;     // one for each split item
  uint32_t partials_ = 0;
  uint32_t staged_queries_ = 0;
  const PageId* last_pages_ = nullptr;
  uint32_t last_table_ = 0;
};

}  // namespace attnd
