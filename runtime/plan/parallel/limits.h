// What the parallel planner is given, and the most that it can make of it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attnd/kernels/abi/view_plan.h"

namespace attnd::parallel {

// A row reads at most this many nested prefixes with other rows.
constexpr uint32_t kMostLevels = 4;

// These hold for every step.
struct Limits {
  uint32_t kv_heads;
  uint32_t group;  // query heads a K/V head
  uint32_t page_shift;
  uint32_t window;
  uint32_t blocks;
  uint32_t tile_shift;  // log2 of a tile's tokens
  uint32_t rows;
  uint32_t tokens;
  bool batch_invariant;

  // A token that shares has a partial result for each level and one of its own. Scratch holds this many for each head.
  constexpr uint32_t token_partials() const { return std::min(tokens, 2 * rows) * (kMostLevels + 1); }
  // Each cut between two blocks adds at most two pieces.
  constexpr uint32_t partials() const { return token_partials() * group * kv_heads + 2 * blocks * abi::kWideQueries; }

  // Each row has its own positions, and there are fewer shared prefixes than rows.
  constexpr uint32_t parts() const { return kv_heads * (2 * rows + tokens * group / abi::kWideQueries); }

  // Where each kind of item starts in the plan, and then each kind of word.
  constexpr uint32_t first_merge() const { return parts() + 2 * blocks; }
  constexpr uint32_t first_append() const { return first_merge() + rows * kv_heads + 2 * blocks; }
  constexpr uint32_t highest_pages() const {
    return abi::item_offset(first_append() + rows + 2 * blocks) / sizeof(uint32_t);
  }
  constexpr uint32_t members() const { return highest_pages() + rows; }
  constexpr size_t plan_bytes() const { return members() * sizeof(uint32_t) + tokens * sizeof(abi::Member); }

  // The planner counts a step's tiles in 32 bits, so its page table can be only so wide.
  constexpr uint32_t most_width() const {
    return std::min<uint64_t>((uint64_t{UINT32_MAX / parts() - 1} << tile_shift) >> page_shift, INT32_MAX);
  }

  // The first position that the token at `position` sees.
  constexpr uint32_t first_seen(uint32_t position) const {
    return window == 0 || position < window ? 0 : position + 1 - window;
  }
};

// The caller's tensors. Nothing in them is trusted.
struct Tables {
  const uint32_t* table;
  uint64_t stride;
  uint32_t rows;
  uint32_t width;
  const int32_t* lengths;
  const uint32_t* starts;  // null for one token a row

  constexpr const uint32_t* of(uint32_t row) const { return table + row * stride; }
};

}  // namespace attnd::parallel
