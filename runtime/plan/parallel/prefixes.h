// The phases that find the rows which start with the same pages, and divide every row into segments.
#pragma once

#include "attnd/kernels/abi/cuts.h"
#include "attnd/runtime/plan/parallel/workspace.h"

namespace attnd::parallel {

// Sharing costs a merge, which a shorter run of tiles, or a smaller part of a row, does not pay for.
constexpr uint32_t kLeastSharedTiles = 2;
constexpr uint32_t kLeastSharedPart = 16;  // one in this many

// Where the entries of a row's table end that others may read with it. A shared item has no mask.
ATTND_PHASE uint32_t sharable_end(const State& s, const Row& row) {
  const Limits& limits = s.limits;
  const uint32_t begin = limits.window.first_seen(row.position);
  const bool can_share = s.liberties.shares && !limits.is_late && row.op == abi::Op::kAttend &&
                         limits.may_share(row.tokens) &&
                         limits.window.first_seen(row.position + row.tokens - 1) == begin &&
                         row.position - begin >= kLeastSharedTiles << limits.tile_shift;
  return can_share ? row.position >> limits.page_shift : 0;
}

ATTND_PHASE uint32_t page_at(const State& s, const Row& row, uint32_t entry) {
  return entry < sharable_end(s, row) ? row.table[entry] : abi::kNone;
}

ATTND_PHASE bool ties_with_previous(const State& s, uint32_t place) {
  const SortKey a = s.keys[place - 1];
  const SortKey b = s.keys[place];
  return a.group == b.group && a.common == b.common && a.page == b.page && a.page != abi::kNone;
}

// Sorts the rows by their tables, while reading each entry about once. In a round, the rows of a group are compared
// with its first, the pivot, and ordered by where they leave it and for which page. Those that tie are the next round's
// groups. Each round tells apart one more depth of branching, and rows that differ only deeper share less. Returns
// whether any two rows start alike.
template <typename Team>
ATTND_PHASE bool sort_by_tables(const State& s) {
  const uint32_t rows = s.row_count;
  const bool any_can_share = Team::any_of(rows, [&](uint32_t r) {
    const Row& row = s.rows[r];
    const uint32_t begin = s.limits.window.first_seen(row.position);
    const uint32_t entry = begin >> s.limits.page_shift;
    // Its step, and what else tells that two rows with the same first page cannot share.
    const uint32_t group = begin % 256 << 8 | row.step;
    s.keys[r] = {group, entry, rows > 1 ? page_at(s, row, entry) : abi::kNone, r};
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
    if (!any_tie || round == 2 * s.limits.levels()) return round > 0;

    Team::for_each_scan(rows, [&](uint32_t i, auto lanes) {
      SortKey& key = s.keys[i];
      const Row& row = s.rows[key.row];
      const Row& pivot = s.rows[s.keys[s.firsts[i]].row];
      const uint32_t end = std::min(sharable_end(s, row), sharable_end(s, pivot));
      const uint32_t common = lanes.mismatch(row.table, pivot.table, s.firsts[i] == i ? end : key.common, end);
      if (lanes.is_first()) key.common = common;
    });
    Team::for_each(rows, [&](uint32_t i) {
      s.keys[i].group = s.firsts[i];
      s.keys[i].page = page_at(s, s.rows[s.keys[i].row], s.keys[i].common);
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

// How far two rows with `common` entries read together, or 0 if that is not worth doing.
ATTND_PHASE uint32_t shared_end_of(const State& s, const Row& a, const Row& b, uint32_t common) {
  const Limits& limits = s.limits;
  const uint32_t begin = limits.window.first_seen(a.position);
  uint32_t end = common << limits.page_shift >> limits.tile_shift << limits.tile_shift;
  if (limits.batch_invariant) end = abi::piece_begin(end);
  if (end <= begin || begin != limits.window.first_seen(b.position)) return 0;
  const uint32_t shorter = std::min(a.position, b.position) - begin;
  return end - begin >= std::max(kLeastSharedTiles << limits.tile_shift, shorter / kLeastSharedPart) ? end : 0;
}

// Divides the sorted rows into prefix trees, each with an item's worth of queries at most.
template <typename Team>
ATTND_PHASE void find_trees(State& s) {
  const uint32_t rows = s.row_count;
  const bool any_shares = Team::find_runs(rows, s.firsts, [&](uint32_t i) {
    return (s.places[i].shared_end = shared_end_of(s, row_at(s, i - 1), row_at(s, i), s.places[i].common)) != 0;
  });
  if (!any_shares) return;

  s.sharing_tokens = Team::prefix_sums(rows, s.tokens_before, [&](uint32_t i) {
    const bool ends_run = i + 1 == rows || s.firsts[i + 1] != s.firsts[i];
    if (ends_run) s.places[s.firsts[i]].run_end = i + 1;
    if (s.firsts[i] != i) s.places[i].tree = abi::kNone;
    return ends_run && s.firsts[i] == i ? 0 : row_at(s, i).tokens;
  });
  Team::for_each(rows, [&](uint32_t first) {
    const uint32_t run_end = s.places[first].run_end;
    if (run_end <= first + 1) return;
    const uint32_t most_tokens = s.limits.item_queries / s.limits.group;
    for (; first < run_end; first = tree_end(s, first, run_end, most_tokens)) s.places[first].tree = first;
  });
  Team::find_runs(rows, s.firsts, [&](uint32_t i) { return s.places[i].tree == abi::kNone; });
  Team::for_each(rows, [&](uint32_t i) { s.places[i].tree = s.firsts[i]; });
}

// Adds the segments of one level, for the rows that read on together. Each of them then starts its own positions later.
// Returns whether there are any.
template <typename Team>
ATTND_PHASE bool share_level(const State& s, uint32_t level) {
  const uint32_t rows = s.row_count;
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
  const uint32_t rows = s.row_count;
  s.sharing_tokens = s.levels = 0;
  if (sort_by_tables<Team>(s)) find_trees<Team>(s);
  if (s.sharing_tokens != 0) {
    s.levels = std::clamp(s.limits.token_partials() / s.sharing_tokens, 1U, s.limits.levels() + 1) - 1;
  } else {  // the rows go back to their own order, in which a host's inputs arrive
    Team::for_each(rows, [&](uint32_t i) { s.keys[i].row = i; });
  }

  Team::for_each(rows, [&](uint32_t i) {
    const Row& row = row_at(s, i);
    for (uint32_t level = 0; level < s.levels; ++level) s.segments[level * rows + i] = {.place = i, .end = abi::kNone};
    s.segments[s.levels * rows + i] = {
        row.tokens, i, s.keys[i].row, s.limits.window.first_seen(row.position), row.position + row.tokens, abi::kNone};
  });
  for (uint32_t level = 0; level < s.levels && share_level<Team>(s, level);) ++level;
}

}  // namespace attnd::parallel
