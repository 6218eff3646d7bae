// The phases that read a caller's tables. They check each row, and find whether its attend items can also append its
// tokens.
#pragma once

#include <optional>
#include <span>

#include "attnd/common/rounding.h"
#include "attnd/runtime/plan/parallel/workspace.h"

namespace attnd::parallel {

// The caller's tensors. Nothing in them is trusted.
struct Tables {
  const uint32_t* table;
  uint64_t stride;
  uint32_t rows;
  uint32_t width;
  const int32_t* lengths;
  const uint32_t* starts;  // null for one token a row
  std::optional<std::span<const int32_t>> parents = std::nullopt;
};

ATTND_PHASE abi::Op op_of(const State& s, const Tables& tables, int32_t length, uint32_t tokens) {
  if (tokens == 0) return abi::Op::kNothing;
  if (length == 0) return abi::Op::kZero;
  const bool fits = length >= int64_t{tokens} && uint32_t(length - 1) >> s.limits.page_shift < tables.width;
  return fits ? abi::Op::kAttend : abi::Op::kPoison;
}

// Returns whether the starts are in order.
template <typename Team>
ATTND_PHASE bool read_rows(const State& s, const Tables& tables) {
  Team::for_each(std::max(s.written_mask + 1, uint32_t{kFilterWords}), [&](uint32_t i) {
    if (i == 0) *s.totals = {};
    if (i < kFilterWords) s.filter[i] = 0;
    if (i <= s.written_mask) s.written[i] = abi::kNone;
  });
  Team::for_each(tables.rows, [&](uint32_t r) {
    const int32_t length = tables.lengths[r];
    const uint32_t token = tables.starts != nullptr ? tables.starts[r] : r;
    const uint32_t end = tables.starts != nullptr ? tables.starts[r + 1] : r + 1;
    if (end < token || end > s.limits.tokens || (r == 0 && token != 0)) Team::raise(s.totals->bad_starts, r + 1);
    const abi::Op op = op_of(s, tables, length, end - token);
    s.rows[r] = {.table = tables.table + r * tables.stride,
                 .op = op,
                 .position = op == abi::Op::kAttend ? length - (end - token) : 0,
                 .token = token,
                 .tokens = end - token};
    if (op == abi::Op::kPoison) Team::raise(s.totals->bad_length, r + 1);
    if (op == abi::Op::kAttend && !s.limits.may_append_inline(end - token)) Team::raise(s.totals->appends_first, 1);
  });
  return s.totals->bad_starts == 0;
}

// Writes the nodes of the rows that branch, and poisons those whose parents are wrong.
template <typename Team>
ATTND_PHASE void read_trees(const State& s, const Tables& tables, abi::Node* nodes) {
  Team::for_each_scan(s.row_count, [&](uint32_t r, auto lanes) {
    const Row row = s.rows[r];
    if (row.op != abi::Op::kAttend) return;
    const auto any_token = [&](auto test) { return lanes.any_of(0, row.tokens, test); };
    const bool is_given = row.token + row.tokens <= tables.parents->size();
    const int32_t* parents = is_given ? tables.parents->data() + row.token : nullptr;
    if (is_given && !any_token([&](uint32_t i) { return parents[i] != static_cast<int32_t>(i - 1); })) return;

    const bool is_tree = is_given && row.tokens <= abi::kMostTreeTokens &&
                         !any_token([&](uint32_t i) { return !abi::is_parent_of(parents[i], i); });
    if (is_tree) any_token([&](uint32_t i) { return nodes[row.token + i] = abi::node_of(parents, i), false; });
    if (!lanes.is_first()) return;
    s.rows[r].is_tree = is_tree;
    if (is_tree) return;
    s.rows[r].op = abi::Op::kPoison;
    s.rows[r].position = 0;
    Team::raise(s.totals->bad_parents, r + 1);
  });
}

// Where the search for a page starts in the set of written ones.
ATTND_PHASE uint32_t slot_of(const State& s, uint32_t page) { return (page * 0x9E3779B1U >> 12) & s.written_mask; }

ATTND_PHASE uint32_t may_be_written(const State& s, uint32_t page) {
  return s.filter[page / 32 % kFilterWords] >> page % 32 & 1;
}

ATTND_PHASE bool is_written(const State& s, uint32_t page) {
  uint32_t slot = slot_of(s, page);
  while (s.written[slot] != page && s.written[slot] != abi::kNone) slot = (slot + 1) & s.written_mask;
  return s.written[slot] == page;
}

// Returns false if another row writes one of the row's pages too, or if the set is too full to tell.
template <typename Team>
ATTND_PHASE bool note_writes(const State& s, uint32_t r) {
  const Row& row = s.rows[r];
  const uint32_t first = row.position >> s.limits.page_shift;
  const uint32_t count = ((row.position + row.tokens - 1) >> s.limits.page_shift) + 1 - first;
  if (count > s.written_mask || Team::add(s.totals->written_pages, count) + count > s.written_mask / 2) return false;
  for (uint32_t entry = first; entry < first + count; ++entry) {
    const uint32_t page = row.table[entry];
    Team::set_bits(s.filter[page / 32 % kFilterWords], 1U << page % 32);
    for (uint32_t slot = slot_of(s, page);; slot = (slot + 1) & s.written_mask) {
      const uint32_t held = Team::replace(s.written[slot], abi::kNone, page);
      if (held == page) return false;
      if (held == abi::kNone) break;
    }
  }
  return true;
}

// Reads every entry that the step follows. An attend item appends only if no other row reads what it writes.
template <typename Team>
ATTND_PHASE void scan_tables(const State& s) {
  const uint32_t rows = s.row_count;
  const bool is_wide = s.totals->appends_first != 0;
  const bool appends_first = Team::any_of(
      rows, [&](uint32_t r) { return is_wide || (s.rows[r].op == abi::Op::kAttend && !note_writes<Team>(s, r)); });

  // With few rows, each is read in several shares at once.
  const uint32_t shift = std::bit_width((Team::scans() - 1) / std::max(rows, 1U));
  Team::for_each_scan(rows << shift, [&](uint32_t turn, auto lanes) {
    Row& row = s.rows[turn >> shift];
    if (row.op != abi::Op::kAttend) return;
    const uint32_t first = s.limits.window.first_seen(row.position) >> s.limits.page_shift;
    const uint32_t first_written = appends_first ? 0 : row.position >> s.limits.page_shift;
    const uint32_t end = ((row.position + row.tokens - 1) >> s.limits.page_shift) + 1;
    const uint32_t share = ((end - first - 1) >> shift) + 1;
    const uint32_t begin = first + (turn & ((1U << shift) - 1)) * share;
    const uint32_t* entries = row.table;
    const uint32_t until = std::min(end, begin + share);

    uint32_t is_suspect = 0;
    const uint32_t highest = lanes.highest(entries, begin, until, [&](uint32_t entry, uint32_t page) {
      is_suspect |= may_be_written(s, page) & (entry < first_written);
    });
    const auto meets_a_write = [&](uint32_t entry) { return is_written(s, entries[entry]); };
    const bool goes_first =
        appends_first || lanes.any_of(begin, is_suspect != 0 ? std::min(until, first_written) : 0, meets_a_write);
    if (!lanes.is_first()) return;
    if (goes_first) Team::raise(s.totals->appends_first, 1);
    Team::raise(row.highest_page, highest);
    Team::raise(s.totals->highest_page, highest);
  });
}

}  // namespace attnd::parallel
