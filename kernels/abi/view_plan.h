// A plan for a step on a caller's pool. It lies at a fixed address, and the host of a GPU never sees it.
//
// It is a header, items, and then words. Block b follows a chain of attend items from item b, and then takes every
// merge whose number is b modulo the blocks. An item's `table` is the number of a row of the caller's page table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attnd/kernels/abi/plan.h"

namespace attnd::abi {

// What was wrong with the contents of a step's tensors.
struct alignas(8) Fault {
  enum Kind : uint32_t {
    kNothing,
    kStarts,     // the row's starts fall, or pass the limit on tokens
    kLength,     // the row's length is past its table, or less than its new tokens
    kPage,       // the row has a page outside the cache
    kFewTokens,  // q has fewer tokens than were planned
    kParents,    // the row's parents are not a tree, or too large a one
  };

  Kind kind;
  uint32_t row;
};

struct alignas(64) PlanHeader {
  const uint32_t* table;
  uint64_t table_stride;  // in entries
  uint32_t tokens;        // kNone if the starts were wrong, so that no q has as many

  // The cache's size is known only when the plan runs. Each row's highest page is in the words from `highest_pages` on.
  uint32_t highest_page;
  uint32_t row_with_highest_page;
  uint32_t highest_pages;

  uint32_t first_append;  // all of these items must be done before any attend item starts
  uint32_t appends;
  uint32_t first_merge;
  uint32_t merges;
};
static_assert(sizeof(PlanHeader) == sizeof(Item));

// Item i is at this offset from the header.
constexpr size_t item_offset(uint32_t index) { return (size_t{index} + 1) * sizeof(Item); }

// Makes an item harmless whose row has a page outside the cache.
constexpr void poison(Item& item) {
  item.op = item.op == Op::kAttend ? Op::kPoison : Op::kNothing;
  item.appends = false;
}

// What only a run can find.
constexpr Fault fault_of(const PlanHeader& plan, uint32_t tokens, uint32_t pages) {
  if (plan.tokens != kNone && plan.tokens > tokens) return {Fault::kFewTokens, 0};
  return {plan.highest_page < pages ? Fault::kNothing : Fault::kPage, plan.row_with_highest_page};
}

}  // namespace attnd::abi
