// The phases that give every block the same share of the tiles.
//
// Parts are dealt in turn, and a block takes one whole if it fits: that needs no merge, and blocks that read the same
// head do so at the same time, out of L2. The other parts' tiles are laid on a line, of which each block takes as much
// as it has room for.
#pragma once

#include "attnd/common/rounding.h"
#include "attnd/runtime/plan/parallel/workspace.h"

namespace attnd::parallel {

ATTND_PHASE uint32_t slices_of(const State& s, const Segment& segment) {
  return divide_up(segment.tokens * s.limits.group, abi::kWideQueries);
}

ATTND_PHASE bool is_shared(const State& s, uint32_t segment) { return segment < s.levels * s.tables.rows; }

// Where the segment's queries start among its tree's.
ATTND_PHASE uint32_t column_of(const State& s, const Segment& segment) {
  if (segment.parent == abi::kNone) return 0;
  return (s.tokens_before[segment.place] - s.tokens_before[s.places[segment.place].tree]) * s.limits.group;
}

// Part `number` of a segment as one item, with no scratch.
ATTND_PHASE abi::Item item_of(const State& s, uint32_t index, uint32_t number) {
  const Segment segment = s.segments[index];
  const uint32_t group = s.limits.group;
  abi::Item item{.op = abi::Op::kAttend,
                 .table = segment.row,
                 .begin = segment.begin,
                 .head = number,
                 .queries = segment.tokens * group};
  if (is_shared(s, index)) {
    item.members = s.limits.members() + 2 * s.tokens_before[s.places[segment.place].tree];
    item.position = item.end = segment.end;
    item.first_query = column_of(s, segment);
    return item;
  }

  const Row row = s.rows[segment.row];
  item.op = row.op;
  item.appends = row.op == abi::Op::kAttend && s.totals->appends_first == 0;
  item.position = row.position;
  item.token = row.token;
  item.begin = std::max(item.begin, s.limits.first_seen(row.position));
  item.end = row.position + row.tokens;
  if (const uint32_t slices = slices_of(s, segment); slices > 1) {
    item.head = number / slices;
    item.first_query = (slices - 1 - number % slices) * abi::kWideQueries;  // the longest first
    item.queries = std::min(uint32_t{abi::kWideQueries}, item.queries - item.first_query);
    item.begin = s.limits.first_seen(row.position + item.first_query / group);
    item.end = row.position + divide_up(item.first_query + item.queries, group);
  }
  return item;
}

ATTND_PHASE abi::Item item_of(const State& s, uint32_t part) {
  const uint32_t segment = s.parts[part].segment;
  return item_of(s, segment, part - s.first_parts[segment]);
}

ATTND_PHASE uint32_t tiles_of(const State& s, const abi::Item& item) {
  const uint32_t shift = s.limits.tile_shift;
  return item.op == abi::Op::kAttend ? ((item.end - 1) >> shift) - (item.begin >> shift) + 1 : 1;
}

// Of the block that has that tile of the line, among those that have any.
ATTND_PHASE uint32_t rank_at(const State& s, uint32_t tile) {
  return s.ranks[last_at_most(s.room_starts, s.limits.blocks, tile)];
}

// Returns the block's load. Its first item has the block's number, and the others have their parts' after those.
ATTND_PHASE uint32_t take_whole_parts(const State& s, uint32_t block, uint32_t most_tiles) {
  uint32_t load = 0;
  uint32_t last = abi::kNone;
  for (uint32_t p = block; p < s.part_count; p += s.limits.blocks) {
    const uint32_t tiles = s.parts[p].tiles;
    if (tiles > most_tiles - load) continue;
    load += tiles;
    s.parts[p].pieces = 1;
    s.parts[p].item = last == abi::kNone ? block : s.limits.blocks + p;
    if (last != abi::kNone) s.parts[last].next = s.limits.blocks + p;
    last = p;
  }
  s.last_whole[block] = last;
  return load;
}

template <typename Team>
ATTND_PHASE void balance(State& s) {
  const uint32_t blocks = s.limits.blocks;
  const uint32_t segments = (s.levels + 1) * s.tables.rows;
  s.make_parts(Team::prefix_sums(segments, s.first_parts,
                                 [&](uint32_t i) { return slices_of(s, s.segments[i]) * s.limits.kv_heads; }));
  const uint32_t tiles = Team::prefix_sums(s.part_count, s.part_starts, [&](uint32_t p) {
    const uint32_t segment = last_at_most(s.first_parts, segments, p);
    const uint32_t own = tiles_of(s, item_of(s, segment, p - s.first_parts[segment]));
    s.parts[p] = {.segment = segment, .tiles = own, .item = abi::kNone, .next = abi::kNone};
    return own;
  });

  // A block may go over its share by what a merge would cost, or by what a long part loses once it is out of step in
  // L2.
  const uint32_t share = divide_up(tiles, blocks);
  const uint32_t most = s.limits.batch_invariant ? tiles : share + std::min(std::max(2U, share / 28), tiles - share);
  Team::prefix_sums(blocks, s.room_starts, [&](uint32_t block) {
    return s.rooms[block] = share - std::min(share, take_whole_parts(s, block, most));
  });
  const auto on_line = [&](uint32_t p) { return s.parts[p].pieces == 0 ? s.parts[p].tiles : 0; };
  if (Team::prefix_sums(s.part_count, s.part_starts, on_line) == 0) return;

  Team::prefix_sums(blocks, s.ranks, [&](uint32_t block) { return s.rooms[block] > 0 ? 1U : 0U; });
  Team::for_each(s.part_count, [&](uint32_t p) {
    if (on_line(p) > 0) s.parts[p].pieces = rank_at(s, s.part_starts[p + 1] - 1) - rank_at(s, s.part_starts[p]) + 1;
  });
}

}  // namespace attnd::parallel
