// The planner of attention: from a command's rows to the items of each block. The same code runs on a GPU and on the
// host.
#pragma once

#include "attnd/runtime/plan/parallel/items.h"

namespace attnd::parallel {

// After a plan that needs too much scratch, it gives up the cuts of parts with many queries, then sharing, and then
// all cuts. Such a plan needs no scratch.
ATTND_PHASE Liberties fewer(Liberties liberties) {
  constexpr uint32_t kFewQueries = 16;
  if (liberties.most_cut_queries > kFewQueries) return {true, kFewQueries};
  return {false, liberties.shares ? kFewQueries : 0};
}

// The state must have its rows, and its totals must be zeros but for what is known of those.
template <typename Team>
ATTND_PHASE void divide_work(State& s) {
  const auto is_too_much = [&](uint32_t) {
    if (s.totals->partials <= s.limits.partials()) return false;
    s.totals->partials = s.totals->merged_queries = 0;
    return true;
  };
  for (;; s.liberties = fewer(s.liberties)) {
    find_segments<Team>(s);
    balance<Team>(s);
    assign_scratch<Team>(s);
    if (!s.limits.batch_invariant || !Team::any_of(1, is_too_much)) return;
  }
}

// Writes the attend items, merges and members where the limits say, and calls `for_row` with each row's number.
template <typename Team>
ATTND_PHASE void write_plan(const State& s, std::byte* plan, auto for_row) {
  const Limits& limits = s.limits;
  auto* items = reinterpret_cast<abi::Item*>(plan + abi::item_offset(0));
  // Three loops in one, so that a GPU runs them side by side.
  Team::for_each(limits.blocks + s.row_count + s.part_count, [&](uint32_t turn) {
    if (turn < limits.blocks) return write_pieces<Team>(s, turn, items);
    const uint32_t r = turn - limits.blocks;
    if (r >= s.row_count) {
      write_whole<Team>(s, r - s.row_count, items);
      return write_merges<Team>(s, r - s.row_count, items + limits.first_merge());
    }
    write_members(s, r, reinterpret_cast<abi::Member*>(plan + limits.members() * sizeof(uint32_t)));
    for_row(r);
  });
}

}  // namespace attnd::parallel
