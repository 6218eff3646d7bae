#pragma once

#include <cstdint>
#include <vector>

#include "attnd/kernels/abi/plan.h"

namespace attnd {

// The host's form of one command's work list. In the arena, the tables follow the items.
struct Plan {
  std::vector<abi::Item> items;
  std::vector<uint32_t> tables;
  uint64_t tiles = 0;     // a rough measure of the work, for the watchdog
  uint64_t attended = 0;  // positions of one K/V head each
  bool attends = false;
  bool appends = false;
  bool touches_every_layer = false;

  // Where the arena last put it.
  uint64_t arena_generation = 0;
  uint32_t arena_offset = 0;

  size_t bytes() const { return items.size() * sizeof(abi::Item) + tables.size() * sizeof(uint32_t); }
};

}  // namespace attnd
