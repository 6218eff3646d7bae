#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/runtime/plan/table_range.h"

namespace attnd {

struct PlannerConfig {
  abi::Geometry geometry;
  abi::PoolLayout layout;
  bool batch_invariant;
  uint8_t layer_group = 0;
};

// The entries that the arena sets aside for a table, so that it can grow in place for a while.
inline size_t room_for(const TableRange& table) {
  const size_t entries = table.pages.size();
  return round_up(entries + 1 + std::min<size_t>(entries / 8, 1024), abi::kArenaAlignment / sizeof(PageId));
}

// The host's form of one command's work list. In the arena, the words follow the items, and the tables lie elsewhere.
struct Plan {
  std::vector<abi::Item> items;
  std::vector<uint32_t> words;     // members, nodes, and what to copy
  std::vector<TableRange> tables;  // until it is in the arena, the `table` of an item with a row is an index into these
  size_t table_room = 0;           // for them all
  uint64_t tiles = 0;              // a rough measure of the work, for the watchdog
  uint64_t attended = 0;           // positions of one K/V head each
  uint8_t layer_group = 0;
  bool attends = false;
  bool appends = false;
  bool touches_every_layer = false;

  // Where the arena last put it.
  uint64_t arena_generation = 0;
  uint32_t arena_offset = 0;

  size_t own_bytes() const { return items.size() * sizeof(abi::Item) + words.size() * sizeof(uint32_t); }
  // The most that it adds to the arena.
  size_t bytes() const { return own_bytes() + table_room * sizeof(PageId); }
};

}  // namespace attnd
