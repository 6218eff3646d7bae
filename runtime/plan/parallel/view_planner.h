// Plans a step on a caller's pool, from tables that may lie on a GPU.
#pragma once

#include "attnd/runtime/plan/parallel/planner.h"
#include "attnd/runtime/plan/parallel/rows.h"

namespace attnd::parallel {

// They are sized to give each block's two consumers one each.
template <typename Team>
ATTND_PHASE void write_appends(const State& s, uint32_t r, uint32_t step_tokens, abi::Item* appends) {
  const Row row = s.rows[r];
  if (row.op != abi::Op::kAttend) return;
  const uint32_t share = divide_up(step_tokens, 2 * s.limits.blocks);
  const uint32_t end = row.position + row.tokens;
  abi::Item item{.op = abi::Op::kAppend, .table = r, .position = row.position, .token = row.token};
  uint32_t index = Team::add(s.totals->appends, divide_up(row.tokens, share));
  for (item.begin = row.position; item.begin < end; item.begin = item.end) {
    item.end = std::min(end, item.begin + share);
    Team::store(appends[index++], item);
  }
}

// `plan` has `limits.plan_bytes()`. Unless it holds one already, `fault` gets what is wrong with the tables.
template <typename Team>
ATTND_PHASE void make_plan(const Limits& limits, const Tables& tables, Memory memory, abi::PlanHeader& plan,
                           abi::Fault& fault) {
  State s(limits, tables.rows, memory);
  auto* words = reinterpret_cast<uint32_t*>(&plan);
  auto* items = reinterpret_cast<abi::Item*>(&plan + 1);
  const Totals& totals = *s.totals;
  const uint32_t rows = tables.rows;

  uint32_t tokens = abi::kNone;
  if (read_rows<Team>(s, tables)) {
    tokens = rows == 0 ? 0 : s.rows[rows - 1].token + s.rows[rows - 1].tokens;
    auto* nodes = reinterpret_cast<abi::Node*>(words + limits.nodes());
    s.nodes = nodes;
    if (tables.parents) read_trees<Team>(s, tables, nodes);
    scan_tables<Team>(s);
    divide_work<Team>(s);
    write_plan<Team>(s, reinterpret_cast<std::byte*>(&plan), [&](uint32_t r) {
      words[limits.highest_pages() + r] = s.rows[r].highest_page;
      if (s.rows[r].highest_page == totals.highest_page) Team::raise(s.totals->row_with_highest_page, r);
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
    const auto report = [&](abi::Fault::Kind kind, uint32_t row_plus_one) {
      if (row_plus_one != 0 && fault.kind == abi::Fault::kNothing) fault = {kind, row_plus_one - 1};
    };
    report(abi::Fault::kStarts, totals.bad_starts);
    report(abi::Fault::kParents, totals.bad_parents);
    report(abi::Fault::kLength, totals.bad_length);
  });
}

}  // namespace attnd::parallel
