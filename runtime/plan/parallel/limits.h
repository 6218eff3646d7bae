// What holds for every step that the planner is given, and the most that it can make of one.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/tree.h"
#include "attnd/kernels/abi/view_plan.h"
#include "attnd/kernels/abi/window.h"

namespace attnd::parallel {

struct Limits {
  uint32_t kv_heads;
  uint32_t group;  // query heads a K/V head
  uint32_t page_shift;
  abi::Window window;
  uint32_t blocks;
  uint32_t tile_shift;  // log2 of a tile's tokens
  uint32_t rows;
  uint32_t tokens;
  bool batch_invariant;
  bool is_late = false;  // each row's position is only the highest that it may have
  // On a caller's pool, scratch is sized for the worst step, so the planner is sparing with it. The engine instead runs
  // a step that needs too much as several commands.
  bool spares_scratch = true;
  // Whether two items may append the same token. They write the same bytes, but on a CPU that is a data race.
  bool may_repeat_appends = false;
  // As in abi::Geometry.
  uint32_t hidden_queries = abi::kWideQueries;
  uint32_t item_queries = abi::kWideQueries;

  constexpr bool splits_columns() const { return item_queries < abi::kWideQueries; }
  // Two larger rows do not fit in one item.
  constexpr bool may_share(uint32_t row_tokens) const { return row_tokens * group <= item_queries / 2; }
  // A wide item has no consumer to spare for appends, unless it splits the columns. Each slice appends what it reads.
  constexpr bool may_append_inline(uint32_t row_tokens) const {
    return row_tokens * group <= abi::kNarrowQueries || (splits_columns() && may_repeat_appends && row_tokens <= 4);
  }
  // A row reads at most this many nested prefixes with other rows.
  constexpr uint32_t levels() const { return spares_scratch ? 4 : 8; }
  // A token that shares has a partial result for each level and one of its own. Scratch holds this many for each head.
  constexpr uint32_t token_partials() const {
    return (spares_scratch ? std::min(tokens, 2 * rows) : tokens) * (levels() + 1);
  }
  // What a plan may use. Each cut between two blocks adds at most two pieces. Under batch invariance no size is enough
  // for every step, and the planner gives up cuts or sharing until the step fits.
  constexpr uint32_t partials() const {
    const uint32_t for_cuts = 2 * blocks * item_queries;
    if (!spares_scratch) return rows > 1 ? UINT32_MAX : for_cuts;
    if (!may_share(1) && !batch_invariant) return for_cuts;
    return (token_partials() * group * kv_heads + for_cuts) * (batch_invariant ? 2 : 1);
  }

  // Each row has its own positions, and there are fewer shared prefixes than rows.
  constexpr uint32_t parts() const { return kv_heads * (2 * rows + tokens * group / item_queries); }

  // Where each kind of item starts in the plan, and then each kind of word.
  constexpr uint32_t first_merge() const { return parts() + 2 * blocks; }
  constexpr uint32_t first_append() const { return first_merge() + parts() + blocks; }
  constexpr uint32_t highest_pages() const {
    return abi::item_offset(first_append() + rows + 2 * blocks) / sizeof(uint32_t);
  }
  constexpr uint32_t members() const { return highest_pages() + rows; }
  constexpr uint32_t nodes() const { return members() + tokens * (sizeof(abi::Member) / sizeof(uint32_t)); }
  constexpr size_t plan_bytes() const { return nodes() * sizeof(uint32_t) + tokens * sizeof(abi::Node); }

  constexpr uint32_t tiles_in(uint32_t begin, uint32_t end) const {
    return ((end - 1) >> tile_shift) - (begin >> tile_shift) + 1;
  }

  constexpr uint32_t tile_cost(uint32_t queries) const {
    return queries <= hidden_queries ? 1 : divide_up(queries, hidden_queries);
  }

  // The planner adds up a step's costs in 32 bits, so a page table can be only so wide.
  constexpr uint32_t most_width() const {
    const uint64_t tiles = UINT32_MAX / parts() / tile_cost(abi::kWideQueries) - 1;
    return std::min<uint64_t>(tiles << tile_shift >> page_shift, INT32_MAX);
  }
};

}  // namespace attnd::parallel
