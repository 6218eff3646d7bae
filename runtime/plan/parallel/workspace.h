// The arrays that the parallel planner's phases hand to each other.
#pragma once

#include <bit>
#include <cstddef>

#include "attnd/runtime/plan/parallel/limits.h"
#include "attnd/runtime/plan/parallel/team.h"

namespace attnd::parallel {

struct Row {
  const uint32_t* table;
  abi::Op op;    // kAttend, kZero, kPoison, or kNothing if it has no token
  uint8_t step;  // which of the command's; only rows of one step share
  bool is_tree;
  uint32_t position;
  uint32_t rope_position;
  uint32_t token;
  uint32_t tokens;
  uint32_t highest_page;
};

// Orders rows so that those with a common prefix are neighbours. See `sort_by_tables`.
struct alignas(16) SortKey {
  uint32_t group;
  uint32_t common;
  uint32_t page;
  uint32_t row;

  constexpr bool operator<(const SortKey& other) const {
    return high() < other.high() || (high() == other.high() && low() < other.low());
  }
  constexpr uint64_t high() const { return uint64_t{group} << 32 | common; }
  constexpr uint64_t low() const { return uint64_t{page} << 32 | row; }
};

// A row's place among the sorted rows.
struct Place {
  uint32_t common;      // table entries that it has in common with the row before it
  uint32_t shared_end;  // how far the two read together; 0 if that is not worth doing
  uint32_t tree;        // the place of its prefix tree's first row, which is its own if it shares nothing
  uint32_t run_end;     // for the first of a run of rows that share
};

// Positions that a run of places read together, or that one row reads alone.
struct Segment {
  uint32_t tokens;  // of all its rows; 0 if there is no such segment
  uint32_t place;   // of the first
  uint32_t row;     // whose table it reads
  uint32_t begin;
  uint32_t end;
  uint32_t parent;  // the segment that ends where it begins, or kNone
};

// A segment's positions for one K/V head and an item's worth of queries. It becomes one item, or several.
struct Part {
  uint32_t segment;
  uint32_t cost;
  uint32_t items;    // 0 if it is not yet given to blocks
  uint32_t block;    // that takes it whole, or kNone if it is on the line
  uint32_t next;     // that block's next whole part, or kNone
  uint32_t root;     // the first part that has all of its tree's queries
  uint32_t results;  // of each query
  uint32_t before;   // the results of the parts that come before it in its rows
  uint32_t partial;  // for a root: how many results a query can have, and then where those start
};
static_assert(sizeof(Part) / sizeof(uint32_t) % 2 == 1,
              "a warp's parts should lie in different banks of shared memory");

struct Totals {
  uint32_t bad_starts;  // the row, plus one
  uint32_t appends_first;
  uint32_t written_pages;
  uint32_t highest_page;
  uint32_t has_slices;  // some row has several items a K/V head
  uint32_t merged_queries;
  uint32_t partials;
  uint32_t merges;
  uint32_t appends;
  uint32_t row_with_highest_page;
  uint32_t bad_length;   // the row, plus one
  uint32_t bad_parents;  // likewise
};

// A filter in front of the set of written pages, which most lookups need go no further than.
constexpr uint32_t kFilterWords = 4096;

// The arrays whose sizes follow from the number of rows.
struct Workspace {
  static constexpr uint32_t written_slots(uint32_t rows) { return std::bit_ceil(8 * std::max(rows, 1U)); }

  // Calls `place` with each array's pointer and its offset, and returns their bytes in all.
  template <typename Place>
  constexpr size_t lay_out(const Limits& limits, uint32_t row_count, Place place) {
    const uint32_t blocks = limits.blocks;
    size_t bytes = 0;
    const auto take = [&]<typename T>(T*& array, uint32_t count) {
      place(array, bytes);
      bytes += (count * sizeof(T) + 15) / 16 * 16;
    };
    take(totals, 1);
    take(filter, kFilterWords);
    take(loads, blocks);
    take(by_load, blocks);
    take(by_cost, blocks);
    take(room_starts, blocks + 1);
    take(ranks, blocks + 1);
    take(first_whole, blocks);
    take(written, written_slots(row_count));
    take(rows, row_count);
    take(keys, row_count);
    take(places, row_count);
    take(firsts, row_count);
    take(least_pages, row_count);
    take(tokens_before, row_count + 1);
    take(segments, (limits.levels() + 1) * row_count);
    take(first_parts, (limits.levels() + 1) * row_count + 1);
    return bytes;
  }

  static constexpr size_t bytes(const Limits& limits, uint32_t rows) {
    return Workspace().lay_out(limits, rows, [](auto&, size_t) {});
  }

  Totals* totals = nullptr;
  Row* rows = nullptr;

  // For a caller's tables.
  uint32_t* filter = nullptr;
  uint32_t* written = nullptr;  // a hash set of the pages that the step appends to

  // By place.
  SortKey* keys = nullptr;
  Place* places = nullptr;
  uint32_t* firsts = nullptr;         // of runs of places
  uint32_t* least_pages = nullptr;    // for a run's first: the least of its rows' highest pages
  uint32_t* tokens_before = nullptr;  // of rows that share

  // By level and then by the first row's place. The level after the last shared one has the rows' own.
  Segment* segments = nullptr;
  uint32_t* first_parts = nullptr;

  // By block.
  uint32_t* loads = nullptr;    // the cost of what it is dealt
  uint64_t* by_load = nullptr;  // keys that sort the blocks, and a round's parts, whose numbers are their low halves
  uint64_t* by_cost = nullptr;
  uint32_t* room_starts = nullptr;  // on the line, where each takes what its whole parts leave of its share
  uint32_t* ranks = nullptr;        // among the blocks that have room
  uint32_t* first_whole = nullptr;  // its first whole part, or kNone
};

constexpr size_t bytes_of_parts(uint32_t parts) { return parts * (sizeof(Part) + sizeof(uint32_t)) + sizeof(uint32_t); }

// `fast` holds the workspace, and the parts too if it has room. Otherwise they go to `spare`, which has room for the
// most.
struct Memory {
  std::byte* fast;
  size_t fast_bytes;
  std::byte* spare;
};

// What a plan may do that takes scratch.
struct Liberties {
  bool shares = true;
  uint32_t most_cut_queries = abi::kWideQueries;  // in a part that goes to several blocks
};

// What every phase works on.
struct State : Workspace {
  ATTND_PHASE State(const Limits& limits, uint32_t row_count, Memory memory)
      : limits(limits), row_count(row_count), left_(memory) {
    const size_t taken = lay_out(limits, row_count, [&]<typename T>(T*& array, size_t offset) {
      array = reinterpret_cast<T*>(memory.fast + offset);
    });
    left_.fast += taken;
    left_.fast_bytes -= taken;
  }

  ATTND_PHASE void make_parts(uint32_t count) {
    part_count = count;
    parts = reinterpret_cast<Part*>(bytes_of_parts(count) <= left_.fast_bytes ? left_.fast : left_.spare);
    part_starts = reinterpret_cast<uint32_t*>(parts + count);
  }

  const Limits& limits;
  const uint32_t row_count;
  const uint32_t written_mask = written_slots(row_count) - 1;
  const abi::Node* nodes = nullptr;  // by token, for the rows that are trees
  Liberties liberties;
  uint32_t sharing_tokens = 0;
  uint32_t levels = 0;  // of shared segments

  uint32_t part_count = 0;
  Part* parts = nullptr;
  uint32_t* part_starts = nullptr;  // on the line of parts that are not taken whole

 private:
  Memory left_;
};

}  // namespace attnd::parallel
