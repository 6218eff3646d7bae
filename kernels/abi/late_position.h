// Late positions: the backend reads each row's position when the step runs, so the host plans for the highest.
#pragma once

#include "attnd/kernels/abi/plan.h"

namespace attnd::abi {

// Keeps the product of two counts of tiles within 32 bits.
constexpr uint32_t kMostLateContext = 1U << 20;

// Moves an item of a one-token row from the position that it was planned for to the real one. Each piece keeps its
// share of the row's tiles. A position past the planned one is a stray: the item then touches no slot, and this
// returns false.
constexpr bool move_to(Item& item, uint32_t position, uint32_t tile_tokens) {
  const uint32_t planned = item.position;
  const bool fits = position <= planned;
  if (item.op != Op::kAttend && item.op != Op::kAppend) return true;

  item.position = item.rope_position = fits ? position : 0;
  if (item.op == Op::kAppend) {
    item.begin = item.position;
    item.end = item.position + (fits ? 1 : 0);
    return fits;
  }
  const auto moved = [&](uint32_t cut) {
    if (cut > planned) return position + 1;
    return cut / tile_tokens * (position / tile_tokens + 1) / (planned / tile_tokens + 1) * tile_tokens;
  };
  item.begin = moved(item.begin);
  item.end = moved(item.end);
  if (!fits || item.begin == item.end) {
    item.begin = item.end = 1;  // no token, in the first tile
    item.appends = false;
  }
  return fits;
}

}  // namespace attnd::abi
