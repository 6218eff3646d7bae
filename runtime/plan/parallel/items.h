// The last phases, which write the plan.
//
// The partial results of one K/V head of a tree are a table, with a column for each query and a line for each of its
// pieces. A part that shares nothing is a tree by itself.
#pragma once

#include "attnd/runtime/plan/parallel/parts.h"

namespace attnd::parallel {

// A merge item has a query for each of a warpgroup's warps, or more.
constexpr uint32_t kLeastMergeQueries = 4;

ATTND_PHASE uint32_t lines_of(const Part& part) { return part.before + part.pieces; }

template <typename Team>
ATTND_PHASE void assign_scratch(const State& s) {
  Team::for_each(s.part_count, [&](uint32_t p) {
    Part& part = s.parts[p];
    const uint32_t head = p - s.first_parts[part.segment];  // if it has a parent, it has one slice
    uint32_t root = p;
    uint32_t before = 0;
    for (uint32_t above = s.segments[part.segment].parent; above != abi::kNone; above = s.segments[above].parent) {
      root = s.first_parts[above] + head;
      before += s.parts[root].pieces;
    }
    part.root = root;
    part.before = before;
    if (before + part.pieces > 1) Team::raise(s.parts[root].partial, before + part.pieces);
  });
  Team::for_each(s.part_count, [&](uint32_t p) {
    const uint32_t lines = s.parts[p].partial;
    s.parts[p].partial = abi::kNone;
    if (lines == 0) return;
    const uint32_t queries = item_of(s, p).queries;
    Team::add(s.totals->merged_queries, queries);
    s.parts[p].partial = Team::add(s.totals->partials, lines * queries);
  });
}

// Tiles [first, end) of a part, which are that piece of it.
ATTND_PHASE abi::Item piece_of(const State& s, uint32_t p, uint32_t piece, uint32_t first, uint32_t end) {
  const Part part = s.parts[p];
  abi::Item item = item_of(s, p);
  const uint32_t shift = s.limits.tile_shift;
  const uint32_t first_tile = item.begin >> shift;
  item.begin = std::max(item.begin, (first_tile + first) << shift);
  item.end = std::min(item.end, (first_tile + end) << shift);
  item.appends = item.appends && item.end > item.position;

  if (const Part& root = s.parts[part.root]; root.partial != abi::kNone) {
    item.stride = part.root == p ? item.queries : s.segments[root.segment].tokens * s.limits.group;
    item.partial = root.partial + (part.before + piece) * item.stride + column_of(s, s.segments[part.segment]);
  }
  return item;
}

// Where the tiles of the line that a block takes end.
ATTND_PHASE uint32_t line_end(const State& s, uint32_t block) {
  return std::min(s.room_starts[block + 1], s.part_starts[s.part_count]);
}

// A block's first piece of the line has a place of its own. Each later one starts its part, and so has that part's.
ATTND_PHASE uint32_t first_piece_index(const State& s, uint32_t block) {
  if (s.room_starts[block] >= line_end(s, block)) return abi::kNone;
  return s.last_whole[block] == abi::kNone ? block : s.limits.blocks + s.part_count + block;
}

template <typename Team>
ATTND_PHASE void write_whole(const State& s, uint32_t p, abi::Item* items) {
  const Part& part = s.parts[p];
  if (part.item == abi::kNone) return;
  abi::Item item = piece_of(s, p, 0, 0, part.tiles);
  item.next = part.next != abi::kNone ? part.next : first_piece_index(s, p % s.limits.blocks);
  Team::store(items[part.item], item);
}

template <typename Team>
ATTND_PHASE void write_pieces(const State& s, uint32_t block, abi::Item* items) {
  uint32_t index = first_piece_index(s, block);
  if (index == abi::kNone && s.last_whole[block] == abi::kNone) Team::store(items[block], abi::Item{});
  if (index == abi::kNone) return;

  const uint32_t end = line_end(s, block);
  uint32_t at = s.room_starts[block];
  uint32_t p = last_at_most(s.part_starts, s.part_count, at);
  for (uint32_t piece = s.ranks[block] - rank_at(s, s.part_starts[p]); index != abi::kNone; piece = 0) {
    const uint32_t until = std::min(end, s.part_starts[p + 1]);
    abi::Item item = piece_of(s, p, piece, at - s.part_starts[p], until - s.part_starts[p]);
    at = until;
    if (at < end) p = last_at_most(s.part_starts, s.part_count, at);
    item.next = at < end ? s.limits.blocks + p : abi::kNone;
    Team::store(items[index], item);
    index = item.next;
  }
}

// A row's own part writes the merges for it, and for the next rows of its tree that have as many lines.
template <typename Team>
ATTND_PHASE void write_merges(const State& s, uint32_t p, abi::Item* merges) {
  const Part part = s.parts[p];
  if (lines_of(part) == 1 || is_shared(s, part.segment)) return;
  const uint32_t share = round_up(divide_up(s.totals->merged_queries, s.limits.blocks), uint32_t{kLeastMergeQueries});
  const Segment& segment = s.segments[part.segment];

  uint32_t queries = 0;
  if (part.root != p) {
    const uint32_t heads = s.limits.kv_heads;  // from one row's part to the next row's
    const uint32_t rows_a_merge = std::bit_floor(std::max(share / s.limits.group, 1U));
    const auto follows = [&](uint32_t place, uint32_t its_part) {
      return place < s.tables.rows && ((place - s.places[place].tree) & (rows_a_merge - 1)) != 0 &&
             lines_of(s.parts[its_part]) == lines_of(s.parts[its_part - heads]);
    };
    if (follows(segment.place, p)) return;
    uint32_t rows = 1;
    while (follows(segment.place + rows, p + rows * heads)) ++rows;
    queries = (s.tokens_before[segment.place + rows] - s.tokens_before[segment.place]) * s.limits.group;
  }

  abi::Item merge = item_of(s, part.root);
  if (part.root == p) queries = merge.queries;
  const uint32_t column = column_of(s, segment);
  merge.op = abi::Op::kMerge;
  merge.appends = false;
  merge.pieces = lines_of(part);
  merge.stride = merge.queries;
  merge.first_query += column;
  merge.partial = s.parts[part.root].partial + column;
  for (uint32_t index = Team::add(s.totals->merges, divide_up(queries, share)); queries > 0; ++index) {
    merge.queries = std::min(share, queries);
    Team::store(merges[index], merge);
    merge.first_query += merge.queries;
    merge.partial += merge.queries;
    queries -= merge.queries;
  }
}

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

ATTND_PHASE void write_members(const State& s, uint32_t place, abi::Member* members) {
  const Segment& own = s.segments[s.levels * s.tables.rows + place];
  if (own.parent == abi::kNone) return;
  members += s.tokens_before[place];
  for (uint32_t i = 0; i < own.tokens; ++i) members[i] = {s.rows[own.row].token + i, 0};
}

}  // namespace attnd::parallel
