// Plans a step on a caller's pool, from tables that may lie on a GPU. The same code runs there and on the host.
#pragma once

#include "attnd/runtime/plan/parallel/items.h"
#include "attnd/runtime/plan/parallel/prefixes.h"
#include "attnd/runtime/plan/parallel/rows.h"

namespace attnd::parallel {

// `plan` has `limits.plan_bytes()`. Unless it holds one already, `fault` gets what is wrong with the tables.
template <typename Team>
ATTND_PHASE void make_plan(const Limits& limits, const Tables& tables, Memory memory, abi::PlanHeader& plan,
                           abi::Fault& fault) {
  State s(limits, tables, memory);
  auto* words = reinterpret_cast<uint32_t*>(&plan);
  auto* items = reinterpret_cast<abi::Item*>(&plan + 1);
  const Totals& totals = *s.totals;
  const uint32_t rows = tables.rows;

  uint32_t tokens = abi::kNone;
  if (read_rows<Team>(s)) {
    tokens = rows == 0 ? 0 : s.rows[rows - 1].token + s.rows[rows - 1].tokens;
    scan_tables<Team>(s);
    find_segments<Team>(s);
    balance<Team>(s);
    assign_scratch<Team>(s);

    // Three loops in one, so that a GPU runs them side by side.
    Team::for_each(limits.blocks + rows + s.part_count, [&](uint32_t turn) {
      if (turn < limits.blocks) return write_pieces<Team>(s, turn, items);
      const uint32_t r = turn - limits.blocks;
      if (r >= rows) {
        write_whole<Team>(s, r - rows, items);
        return write_merges<Team>(s, r - rows, items + limits.first_merge());
      }
      words[limits.highest_pages() + r] = s.rows[r].highest_page;
      if (s.rows[r].highest_page == totals.highest_page) Team::raise(s.totals->row_with_highest_page, r);
      write_members(s, r, reinterpret_cast<abi::Member*>(words + limits.members()));
      if (totals.appends_first != 0) write_appends<Team>(s, r, tokens, items + limits.first_append());
    });
  }

  Team::for_each(1, [&](uint32_t) {
    plan = {.table = tables.table,
            .table_stride = tables.stride,
            .tokens = tokens,
            .highest_page = totals.highest_page,
            .row_with_highest_page = totals.row_with_highest_page,
            .highest_pages = limits.highest_pages(),
            .first_append = limits.first_append(),
            .appends = totals.appends,
            .first_merge = limits.first_merge(),
            .merges = totals.merges};
    if ((totals.bad_starts | totals.bad_length) == 0 || fault.kind != abi::Fault::kNothing) return;
    fault = totals.bad_starts != 0 ? abi::Fault{abi::Fault::kStarts, totals.bad_starts - 1}
                                   : abi::Fault{abi::Fault::kLength, totals.bad_length - 1};
  });
}

}  // namespace attnd::parallel
