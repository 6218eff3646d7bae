// The phases that give every block the same share of the work.
//
// Parts are dealt in rounds, and a block keeps one whole if it fits: that needs no merge, and blocks that read the same
// head do so at the same time, out of L2. The other parts are laid on a line, of which each block takes as much as it
// has room for.
#pragma once

#include "attnd/runtime/plan/parallel/parts.h"

namespace attnd::parallel {

// A block may go this far over its share to keep a part whole, since a merge would cost as much.
constexpr uint32_t kMergeCost = 2;
// And by one in this many if no part at all is then cut, since long parts that fall out of step in L2 lose more.
constexpr uint32_t kUncutExcess = 28;
// One block in this many may be left idle.
constexpr uint32_t kMostIdlePart = 16;

// Puts the part before the block's others, so the rounds are dealt from the last.
ATTND_PHASE void give(const State& s, uint32_t block, uint32_t p) {
  s.loads[block] += s.parts[p].cost;
  s.parts[p].next = std::exchange(s.first_whole[block], p);
}

// An extend's slices differ in length and are costly to cut. So if there are any, the costliest part of each round goes
// to the block that has least, and so on.
template <typename Team>
ATTND_PHASE void deal(const State& s) {
  const uint32_t blocks = s.limits.blocks;
  const uint32_t rounds = divide_up(s.part_count, blocks);
  const bool is_by_cost = s.totals->has_slices != 0;
  Team::for_each(blocks, [&](uint32_t block) {
    s.loads[block] = 0;
    s.first_whole[block] = abi::kNone;
    for (uint32_t round = is_by_cost ? 0 : rounds; round-- > 0;) {
      if (const uint32_t p = round * blocks + block; p < s.part_count) give(s, block, p);
    }
  });
  for (uint32_t round = is_by_cost ? rounds : 0; round-- > 0;) {
    const uint32_t count = std::min(blocks, s.part_count - round * blocks);
    Team::for_each(blocks, [&](uint32_t i) {
      const uint32_t p = round * blocks + i;
      s.by_load[i] = uint64_t{s.loads[i]} << 32 | i;
      if (i < count) s.by_cost[i] = uint64_t{~s.parts[p].cost} << 32 | p;
    });
    Team::sort(s.by_load, blocks);
    Team::sort(s.by_cost, count);
    Team::for_each(
        count, [&](uint32_t i) { give(s, static_cast<uint32_t>(s.by_load[i]), static_cast<uint32_t>(s.by_cost[i])); });
  }
}

// Under batch invariance. Late rows are cut only once their positions are known, and then not where it needs it.
ATTND_PHASE bool can_cut_in_pieces(const State& s, const abi::Item& item) {
  return !s.limits.is_late && item.queries <= s.liberties.most_cut_queries && abi::has_several_pieces(item);
}

// Returns the block's load. A part that cannot be cut is kept if half of it fits.
ATTND_PHASE uint32_t keep_whole_parts(const State& s, uint32_t block, uint64_t most_cost) {
  uint32_t load = 0;
  uint32_t* link = &s.first_whole[block];
  for (uint32_t p = *link; p != abi::kNone; p = s.parts[p].next) {
    Part& part = s.parts[p];
    const bool can_cut = !s.limits.batch_invariant || can_cut_in_pieces(s, item_of(s, p));
    if (load + (can_cut ? part.cost : part.cost / 2) > most_cost) continue;
    load += part.cost;
    part.items = part.results = 1;
    part.block = block;
    *std::exchange(link, &part.next) = p;
  }
  *link = abi::kNone;
  return load;
}

// The place on the line nearest to `at` where a block may start: between tiles or, under batch invariance, pieces.
ATTND_PHASE uint32_t nearest_start(const State& s, uint32_t at) {
  if (at >= s.part_starts[s.part_count]) return s.part_starts[s.part_count];
  const uint32_t p = last_at_most(s.part_starts, s.part_count, at);
  const abi::Item item = item_of(s, p);
  const uint32_t tile_cost = s.limits.tile_cost(item.queries);
  const uint32_t cost = at - s.part_starts[p];
  uint32_t below = cost / tile_cost * tile_cost;
  uint32_t above = below + tile_cost;
  if (s.limits.batch_invariant) {
    const uint32_t position = position_at(s, item, cost);
    const bool can_cut = can_cut_in_pieces(s, item);
    const uint32_t begin = can_cut ? abi::piece_begin(position) : 0;
    const uint32_t end = can_cut ? abi::piece_end(position) : item.end;
    below = begin <= item.begin ? 0 : s.limits.tiles_in(item.begin, begin) * tile_cost;
    above = std::min(s.limits.tiles_in(item.begin, end) * tile_cost, s.parts[p].cost);
  }
  return s.part_starts[p] + (cost - below < above - cost ? below : above);
}

// Of the block that has that place on the line, among those that have any.
ATTND_PHASE uint32_t rank_at(const State& s, uint32_t at) {
  return s.ranks[last_at_most(s.room_starts, s.limits.blocks, at)];
}

// With split columns nothing hides the start and the end of an item. So if the parts are few and equal, a few blocks
// may be left idle to give each of the others one item.
template <typename Team>
ATTND_PHASE uint32_t share_of(const State& s, uint32_t cost) {
  const uint32_t share = divide_up(cost, s.limits.blocks);
  if (!s.limits.splits_columns() || s.part_count == 0 || s.part_count > s.limits.blocks) return share;
  const uint32_t even = divide_up(s.parts[0].cost, s.limits.blocks / s.part_count);
  const bool differ = Team::any_of(s.part_count, [&](uint32_t p) { return s.parts[p].cost != s.parts[0].cost; });
  return differ || even > share + share / kMostIdlePart ? share : even;
}

template <typename Team>
ATTND_PHASE void balance(State& s) {
  const uint32_t blocks = s.limits.blocks;
  const uint32_t share = share_of<Team>(s, list_parts<Team>(s));
  deal<Team>(s);
  const uint64_t most_uncut = uint64_t{share} + std::max(uint32_t{kMergeCost}, share / kUncutExcess);
  const bool cuts = Team::any_of(blocks, [&](uint32_t block) { return s.loads[block] > most_uncut; });
  const uint64_t most = cuts ? uint64_t{share} + kMergeCost : most_uncut;
  Team::prefix_sums(blocks, s.room_starts,
                    [&](uint32_t block) { return share - std::min(share, keep_whole_parts(s, block, most)); });
  const auto on_line = [&](uint32_t p) { return s.parts[p].block != abi::kNone ? 0 : s.parts[p].cost; };
  if (Team::prefix_sums(s.part_count, s.part_starts, on_line) == 0) return;

  if (s.limits.batch_invariant || s.limits.hidden_queries < abi::kWideQueries) {
    Team::for_each(blocks + 1, [&](uint32_t block) { s.room_starts[block] = nearest_start(s, s.room_starts[block]); });
  }
  Team::prefix_sums(blocks, s.ranks,
                    [&](uint32_t block) { return s.room_starts[block] < s.room_starts[block + 1] ? 1U : 0U; });
  Team::for_each(s.part_count, [&](uint32_t p) {
    if (on_line(p) == 0) return;
    Part& part = s.parts[p];
    part.items = part.results = rank_at(s, s.part_starts[p + 1] - 1) - rank_at(s, s.part_starts[p]) + 1;
  });
}

}  // namespace attnd::parallel
