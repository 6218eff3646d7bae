// The phase that divides the segments into parts, and the items that those stand for.
#pragma once

#include "attnd/runtime/plan/parallel/prefixes.h"

namespace attnd::parallel {

ATTND_PHASE uint32_t slices_of(const State& s, const Segment& segment) {
  return divide_up(segment.tokens * s.limits.group, s.limits.item_queries);
}

ATTND_PHASE uint32_t shared_segments(const State& s) { return s.levels * s.row_count; }

// Where the segment's queries start among its tree's.
ATTND_PHASE uint32_t column_of(const State& s, const Segment& segment) {
  if (segment.parent == abi::kNone) return 0;
  return (s.tokens_before[segment.place] - s.tokens_before[s.places[segment.place].tree]) * s.limits.group;
}

// Part `number` of a segment as one item, with no scratch. They are numbered by head, and then by slice.
ATTND_PHASE abi::Item item_of(const State& s, uint32_t index, uint32_t number) {
  const Segment segment = s.segments[index];
  const Row row = s.rows[segment.row];
  const uint32_t group = s.limits.group;
  const uint32_t slices = slices_of(s, segment);
  abi::Item item{.op = row.op,
                 .step = row.step,
                 .table = segment.row,
                 .begin = segment.begin,
                 .end = segment.end,
                 .head = number,
                 .queries = segment.tokens * group};

  if (index < shared_segments(s)) {
    item.members = s.limits.members() + 2 * s.tokens_before[s.places[segment.place].tree];
    item.position = segment.end;
    item.first_query = column_of(s, segment);
  } else {
    item.appends = row.op == abi::Op::kAttend && s.totals->appends_first == 0;
    item.position = row.position;
    item.rope_position = row.rope_position;
    item.token = row.token;
    if (row.is_tree) item.nodes = s.limits.nodes() + row.token;
  }

  if (slices > 1) {
    item.head = number / slices;
    item.first_query = (slices - 1 - number % slices) * s.limits.item_queries;  // the longest first
    item.queries = std::min(s.limits.item_queries, item.queries - item.first_query);
    item.begin = s.limits.window.first_seen(row.position + (row.is_tree ? 0 : item.first_query / group));
    item.end = row.position + divide_up(item.first_query + item.queries, group);
  }

  if (s.limits.batch_invariant && row.op == abi::Op::kAttend) {
    item.cuts = segment.parent == abi::kNone ? abi::Cuts::kFolded : abi::Cuts::kApart;
  }
  return item;
}

ATTND_PHASE abi::Item item_of(const State& s, uint32_t part) {
  const uint32_t segment = s.parts[part].segment;
  return item_of(s, segment, part - s.first_parts[segment]);
}

ATTND_PHASE uint32_t cost_of(const State& s, const abi::Item& item) {
  if (item.op != abi::Op::kAttend) return 1;
  return s.limits.tiles_in(item.begin, item.end) * s.limits.tile_cost(item.queries);
}

// The position in a part's item that has that much of its cost before it.
ATTND_PHASE uint32_t position_at(const State& s, const abi::Item& item, uint32_t cost) {
  const uint32_t tile = (item.begin >> s.limits.tile_shift) + cost / s.limits.tile_cost(item.queries);
  return std::min(std::max(tile << s.limits.tile_shift, item.begin), item.end);
}

// Returns the cost of them all.
template <typename Team>
ATTND_PHASE uint32_t list_parts(State& s) {
  const uint32_t segments = shared_segments(s) + s.row_count;
  s.make_parts(Team::prefix_sums(segments, s.first_parts, [&](uint32_t i) {
    const Segment& segment = s.segments[i];
    if (segment.tokens * s.limits.group > s.limits.item_queries) Team::raise(s.totals->has_slices, 1);
    return slices_of(s, segment) * s.limits.kv_heads;
  }));
  return Team::prefix_sums(s.part_count, s.part_starts, [&](uint32_t p) {
    const uint32_t segment = last_at_most(s.first_parts, segments, p);
    const uint32_t cost = cost_of(s, item_of(s, segment, p - s.first_parts[segment]));
    s.parts[p] = {.segment = segment, .cost = cost, .block = abi::kNone};
    return cost;
  });
}

}  // namespace attnd::parallel
