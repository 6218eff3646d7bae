// The phases that find the rows which start with the same pages, and divide every row into segments.
#pragma once

#include "attnd/runtime/plan/parallel/workspace.h"

namespace attnd::parallel {

// Sharing costs a merge, which a shorter run of tiles, or a smaller part of a row, does not pay for.
constexpr uint32_t kLeastSharedTiles = 2;
constexpr uint32_t kLeastSharedPart = 16;  // one in this many
// Each round of the sort tells apart one more depth of branching. Rows that differ only deeper share less.
constexpr uint32_t kMostRounds = 8;

// The entries of a row's table that others may read with it. A shared item has no mask, and only narrow rows fit in
// one.
ATTND_PHASE uint32_t sharable_entries(const State& s, uint32_t r) {
  const Row& row = s.rows[r];
  const bool can_share = !s.limits.batch_invariant && row.op == abi::Op::kAttend &&
                         row.tokens * s.limits.group <= abi::kNarrowQueries &&
                         s.limits.first_seen(row.position + row.tokens - 1) == 0 &&
                         row.position >= kLeastSharedTiles << s.limits.tile_shift;
  return can_share ? row.position >> s.limits.page_shift : 0;
}

ATTND_PHASE uint32_t page_at(const State& s, uint32_t r, uint32_t entry) {
  return entry < sharable_entries(s, r) ? s.tables.of(r)[entry] : abi::kNone;
}

ATTND_PHASE bool ties_with_previous(const State& s, uint32_t place) {
  const SortKey a = s.keys[place - 1];
  const SortKey b = s.keys[place];
  return a.group == b.group && a.common == b.common && a.page == b.page && a.page != abi::kNone;
}

// Sorts the rows by their tables, while reading each entry about once. In a round, the rows of a group are compared
// with its first, the pivot, and ordered by where they leave it and for which page. Those that tie are the next round's
// groups. Returns whether any two rows start alike.
template <typename Team>
ATTND_PHASE bool sort_by_tables(const State& s) {
  const uint32_t rows = s.tables.rows;
  const bool any_can_share = Team::any_of(rows, [&](uint32_t r) {
    s.keys[r] = {0, 0, rows > 1 ? page_at(s, r, 0) : abi::kNone, r};
    s.places[r] = {.tree = r};
    return s.keys[r].page != abi::kNone;
  });
  if (!any_can_share) return false;

  for (uint32_t round = 0;; ++round) {
    Team::sort(s.keys, rows);
    const bool any_tie = Team::find_runs(rows, s.firsts, [&](uint32_t i) {
      if (s.keys[i - 1].group == s.keys[i].group) s.places[i].common = std::min(s.keys[i - 1].common, s.keys[i].common);
      return ties_with_previous(s, i);
    });
    if (!any_tie || round == kMostRounds) return round > 0;

    Team::for_each_scan(rows, [&](uint32_t i, auto lanes) {
      SortKey& key = s.keys[i];
      const uint32_t pivot = s.keys[s.firsts[i]].row;
      const uint32_t end = std::min(sharable_entries(s, key.row), sharable_entries(s, pivot));
      const uint32_t common =
          lanes.mismatch(s.tables.of(key.row), s.tables.of(pivot), key.row == pivot ? end : key.common, end);
      if (lanes.is_first()) key.common = common;
    });
    Team::for_each(rows, [&](uint32_t i) {
      s.keys[i].group = s.firsts[i];
      s.keys[i].page = page_at(s, s.keys[i].row, s.keys[i].common);
    });
  }
}

ATTND_PHASE const Row& row_at(const State& s, uint32_t place) { return s.rows[s.keys[place].row]; }

// If too many rows share, a tree ends where they have least in common, but is at least half full.
ATTND_PHASE uint32_t tree_end(const State& s, uint32_t first, uint32_t run_end, uint32_t most_tokens) {
  const uint32_t most_rows = std::min(run_end - first, most_tokens);
  const uint32_t full =
      first + last_at_most(s.tokens_before + first, most_rows + 1, s.tokens_before[first] + most_tokens);
  if (full == run_end) return full;
  uint32_t end = full;
  uint32_t least = abi::kNone;
  for (uint32_t place = full; place > (first + full) / 2; --place) {
    const uint32_t shared_end = s.places[place].shared_end;
    if (shared_end < least) end = place;
    least = std::min(least, shared_end);
  }
  return end;
}

// Divides the sorted rows into prefix trees, each with an item's worth of queries at most.
template <typename Team>
ATTND_PHASE void find_trees(const State& s) {
  const uint32_t rows = s.tables.rows;
  const uint32_t shift = s.limits.tile_shift;
  const bool any_shares = Team::find_runs(rows, s.firsts, [&](uint32_t i) {
    const uint32_t end = s.places[i].common << s.limits.page_shift >> shift << shift;
    const uint32_t shorter = std::min(row_at(s, i - 1).position, row_at(s, i).position);
    const bool is_worth_it = end >= kLeastSharedTiles << shift && end >= shorter / kLeastSharedPart;
    if (is_worth_it) s.places[i].shared_end = end;
    return is_worth_it;
  });
  if (!any_shares) return;

  Team::prefix_sums(rows, s.tokens_before, [&](uint32_t i) {
    if (i + 1 == rows || s.firsts[i + 1] != s.firsts[i]) s.places[s.firsts[i]].run_end = i + 1;
    if (s.firsts[i] != i) s.places[i].tree = abi::kNone;
    return row_at(s, i).tokens;
  });
  Team::for_each(rows, [&](uint32_t first) {
    const uint32_t run_end = s.places[first].run_end;
    if (run_end <= first + 1) return;
    Team::add(s.totals->sharing_tokens, s.tokens_before[run_end] - s.tokens_before[first]);
    const uint32_t most_tokens = abi::kWideQueries / s.limits.group;
    for (; first < run_end; first = tree_end(s, first, run_end, most_tokens)) s.places[first].tree = first;
  });
  Team::find_runs(rows, s.firsts, [&](uint32_t i) { return s.places[i].tree == abi::kNone; });
  Team::for_each(rows, [&](uint32_t i) { s.places[i].tree = s.firsts[i]; });
}

// Adds the segments of one level, for the rows that read on together. Each of them then starts its own positions later.
// Returns whether there are any.
template <typename Team>
ATTND_PHASE bool share_level(const State& s, uint32_t level) {
  const uint32_t rows = s.tables.rows;
  Segment* shared = s.segments + level * rows;
  Segment* own = s.segments + s.levels * rows;
  const bool any_shares = Team::find_runs(rows, s.firsts, [&](uint32_t i) {
    // The last level is kept for a prefix that is most of what the rows have left.
    const uint32_t most_of_the_rest =
        level > 0 && level + 1 == s.levels ? (row_at(s, i).position - own[i].begin) / 2 : 0;
    const uint32_t least_end = own[i].begin + std::max(kLeastSharedTiles << s.limits.tile_shift, most_of_the_rest);
    return s.places[i].tree != i && own[i].parent == own[i - 1].parent && s.places[i].shared_end >= least_end;
  });
  if (!any_shares) return false;

  Team::for_each(rows, [&](uint32_t i) { s.least_pages[i] = abi::kNone; });
  const auto for_each_sharer = [&](auto turn) {
    Team::for_each(rows, [&](uint32_t i) {
      if (s.firsts[i] != i || (i + 1 < rows && s.firsts[i + 1] == i)) turn(i, s.firsts[i]);
    });
  };
  for_each_sharer([&](uint32_t i, uint32_t first) {
    Team::add(shared[first].tokens, own[i].tokens);
    Team::lower(s.least_pages[first], row_at(s, i).highest_page);
    if (i != first) Team::lower(shared[first].end, s.places[i].shared_end);
  });
  for_each_sharer([&](uint32_t i, uint32_t first) {
    // If this row has a page outside the cache, so have all of them.
    if (row_at(s, i).highest_page == s.least_pages[first]) Team::raise(shared[first].row, own[i].row);
    if (i == first) shared[i].begin = own[i].begin, shared[i].parent = own[i].parent;
    own[i].begin = shared[first].end;
    own[i].parent = level * rows + first;
  });
  return true;
}

// Sets `levels`, which is as many as scratch has room for.
template <typename Team>
ATTND_PHASE void find_segments(State& s) {
  const uint32_t rows = s.tables.rows;
  if (sort_by_tables<Team>(s)) find_trees<Team>(s);
  const uint32_t sharing = s.totals->sharing_tokens;
  s.levels = sharing == 0 ? 0 : std::clamp(s.limits.token_partials() / sharing, 1U, kMostLevels + 1) - 1;

  Team::for_each(rows, [&](uint32_t i) {
    for (uint32_t level = 0; level < s.levels; ++level) s.segments[level * rows + i] = {.place = i, .end = abi::kNone};
    s.segments[s.levels * rows + i] = {row_at(s, i).tokens, i, s.keys[i].row, 0, 0, abi::kNone};
  });
  for (uint32_t level = 0; level < s.levels && share_level<Team>(s, level);) ++level;
}

}  // namespace attnd::parallel
