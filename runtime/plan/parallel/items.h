// The last phases, which write the plan.
//
// The partial results of one K/V head of a tree are a table, with a column for each query and a line for each of its
// results. A part that shares nothing is a tree by itself.
#pragma once

#include "attnd/runtime/plan/parallel/load_balance.h"

namespace attnd::parallel {

// A merge item has a query for each of a warpgroup's warps, or more, unless they divide a query's columns.
ATTND_PHASE uint32_t least_merge_queries(const Limits& limits) { return limits.splits_columns() ? 1 : 4; }

ATTND_PHASE uint32_t lines_of(const Part& part) { return part.before + part.results; }

// Under batch invariance a part has a result for each piece, but the item that starts its rows folds its own.
ATTND_PHASE uint32_t results_of(const State& s, uint32_t p) {
  const abi::Item item = item_of(s, p);
  if (item.cuts == abi::Cuts::kApart) return abi::pieces_in(item.begin, item.end);
  if (item.cuts == abi::Cuts::kNone || s.parts[p].items == 1) return s.parts[p].items;
  const uint32_t block = last_at_most(s.room_starts, s.limits.blocks, s.part_starts[p]);
  return 1 + abi::pieces_in(position_at(s, item, s.room_starts[block + 1] - s.part_starts[p]), item.end);
}

template <typename Team>
ATTND_PHASE void assign_scratch(const State& s) {
  if (s.limits.batch_invariant) {
    Team::for_each(s.part_count, [&](uint32_t p) { s.parts[p].results = results_of(s, p); });
  }
  Team::for_each(s.part_count, [&](uint32_t p) {
    Part& part = s.parts[p];
    const uint32_t head = p - s.first_parts[part.segment];  // if it has a parent, it has one slice
    uint32_t root = p;
    uint32_t before = 0;
    for (uint32_t above = s.segments[part.segment].parent; above != abi::kNone; above = s.segments[above].parent) {
      root = s.first_parts[above] + head;
      before += s.parts[root].results;
    }
    part.root = root;
    part.before = before;
    if (lines_of(part) > 1) Team::raise(s.parts[root].partial, lines_of(part));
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

// That item of a part, which has [first, end) of its cost.
ATTND_PHASE abi::Item piece_of(const State& s, uint32_t p, uint32_t number, uint32_t first, uint32_t end) {
  const Part part = s.parts[p];
  const Segment& segment = s.segments[part.segment];
  const abi::Item whole = item_of(s, p);
  abi::Item item = whole;
  if (part.items > 1) {
    item.begin = position_at(s, whole, first);
    item.end = position_at(s, whole, end);
  }
  uint32_t line = part.before + number;
  if (item.cuts != abi::Cuts::kNone && number > 0) {
    item.cuts = abi::Cuts::kApart;
    line = lines_of(part) - abi::pieces_in(item.begin, whole.end);
  }
  item.appends = item.appends && item.end > item.position;

  if (const Part& root = s.parts[part.root]; root.partial != abi::kNone) {
    item.stride = segment.parent == abi::kNone ? item.queries : s.segments[root.segment].tokens * s.limits.group;
    item.partial = root.partial + line * item.stride + column_of(s, segment);
  }
  return item;
}

// The order of a block's items, and where they go in the plan. Its first has the block's number. Any other that starts
// a part has that part's, after the blocks'.
struct Chain {
  ATTND_PHASE Chain(const State& s, uint32_t block)
      : begin(s.room_starts[block]), end(std::min(s.room_starts[block + 1], s.part_starts[s.part_count])) {
    const uint32_t whole = s.first_whole[block];
    // Parts run in their order: shared ones, for which many merges wait, and then the rows as their inputs arrive. But
    // slices of one head start together, so that they read it out of L2.
    const bool pieces_go_first =
        begin < end && whole != abi::kNone && s.totals->has_slices == 0 && begin < s.part_starts[whole];
    if (pieces_go_first || whole == abi::kNone) {
      first_piece = block;
      first_whole = after_pieces = whole == abi::kNone ? abi::kNone : s.limits.blocks + whole;
    } else {
      first_whole = block;
      first_piece = after_wholes = begin < end ? s.limits.blocks + s.part_count + block : abi::kNone;
    }
  }

  // Its share of the line.
  uint32_t begin;
  uint32_t end;

  uint32_t first_whole;
  uint32_t first_piece;
  uint32_t after_wholes = abi::kNone;
  uint32_t after_pieces = abi::kNone;
};

template <typename Team>
ATTND_PHASE void write_whole(const State& s, uint32_t p, abi::Item* items) {
  const Part& part = s.parts[p];
  if (part.block == abi::kNone) return;
  const Chain chain(s, part.block);
  abi::Item item = piece_of(s, p, 0, 0, part.cost);
  item.next = part.next != abi::kNone ? s.limits.blocks + part.next : chain.after_wholes;
  Team::store(items[p == s.first_whole[part.block] ? chain.first_whole : s.limits.blocks + p], item);
}

template <typename Team>
ATTND_PHASE void write_pieces(const State& s, uint32_t block, abi::Item* items) {
  const Chain chain(s, block);
  if (chain.begin >= chain.end) {
    if (chain.first_whole == abi::kNone) Team::store(items[block], abi::Item{});
    return;
  }

  uint32_t index = chain.first_piece;
  uint32_t p = last_at_most(s.part_starts, s.part_count, chain.begin);
  for (uint32_t at = chain.begin, piece = s.ranks[block] - rank_at(s, s.part_starts[p]); at < chain.end; piece = 0) {
    const uint32_t until = std::min(chain.end, s.part_starts[p + 1]);
    abi::Item item = piece_of(s, p, piece, at - s.part_starts[p], until - s.part_starts[p]);
    at = until;
    if (at < chain.end) p = last_at_most(s.part_starts, s.part_count, at);
    item.next = at < chain.end ? s.limits.blocks + p : chain.after_pieces;
    Team::store(items[std::exchange(index, item.next)], item);
  }
}

// A row's own part writes the merges for it, and for the next rows of its tree that have as many lines.
template <typename Team>
ATTND_PHASE void write_merges(const State& s, uint32_t p, abi::Item* merges) {
  const Part part = s.parts[p];
  if (lines_of(part) == 1 || part.segment < shared_segments(s)) return;
  const Segment& segment = s.segments[part.segment];
  const uint32_t head = p - s.first_parts[part.segment];
  const uint32_t share = round_up(divide_up(s.totals->merged_queries, s.limits.blocks), least_merge_queries(s.limits));

  uint32_t queries = 0;
  if (segment.parent != abi::kNone) {
    const uint32_t rows_a_merge = std::bit_floor(std::max(share / s.limits.group, 1U));
    const auto lines_at = [&](uint32_t place) {
      return lines_of(s.parts[s.first_parts[shared_segments(s) + place] + head]);
    };
    const auto follows = [&](uint32_t place) {
      return place < s.row_count && ((place - s.places[place].tree) & (rows_a_merge - 1)) != 0 &&
             lines_at(place) == lines_at(place - 1);
    };
    if (follows(segment.place)) return;
    uint32_t end = segment.place + 1;
    while (follows(end)) ++end;
    queries = (s.tokens_before[end] - s.tokens_before[segment.place]) * s.limits.group;
  }

  abi::Item merge = item_of(s, part.root);
  if (segment.parent == abi::kNone) queries = merge.queries;
  const uint32_t column = column_of(s, segment);
  merge.op = abi::Op::kMerge;
  merge.appends = false;
  merge.begin = merge.end = 0;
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

ATTND_PHASE void write_members(const State& s, uint32_t place, abi::Member* members) {
  if (s.sharing_tokens == 0) return;
  const Row& row = row_at(s, place);
  const uint32_t first = s.tokens_before[place];
  for (uint32_t i = 0; i < s.tokens_before[place + 1] - first; ++i)
    members[first + i] = {row.token + i, row.rope_position + (row.is_tree ? s.nodes[row.token + i].depth : i)};
}

}  // namespace attnd::parallel
