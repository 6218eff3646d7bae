// What the engine knows of one sequence.
#pragma once

#include <algorithm>
#include <chrono>
#include <unordered_map>
#include <vector>

#include "attnd/runtime/cache/page_list.h"
#include "attnd/runtime/cache/stored_pages.h"

namespace attnd {

// Of one layer group.
struct Table {
  PageList pages;
  uint32_t first = 0;    // a window has let go of the entries before this one, which mean nothing
  uint64_t version = 0;  // two tables with the same version have the same entries

  size_t size() const { return pages.size(); }
  std::span<const PageId> held() const { return pages.entries().subspan(first); }
};

constexpr uint32_t kNoChange = UINT32_MAX;

struct Sequence {
  std::vector<Table> tables;  // by group
  // By layer, and empty in the scheduler's pages.
  std::vector<uint32_t> lengths;
  std::vector<uint32_t> seen_from;       // the first position that its last step, or any later one, can see
  std::vector<uint64_t> cut_at;          // the cache's version when it was started, or last lost tokens
  Encoding encoding;                     // of the tokens that it holds
  std::vector<uint32_t> rotary_changes;  // the first position that has another setting than that, or kNoChange

  uint64_t ready_after = 0;  // the copy that brings its last page to the pool
  std::chrono::steady_clock::time_point last_used;
  Lineage lineage;
  bool is_orphan = false;   // its client vanished, and no later one has shown that it knows of it
  bool is_adopted = false;  // it began with another's pages, and so must keep to their rotary setting
  bool is_swapped = false;  // its tables have StoredIds

  bool in_scheduler_pages() const { return lengths.empty(); }
  uint32_t publishable() const { return rotary_changes.empty() ? kNoChange : std::ranges::min(rotary_changes); }
  uint64_t held_pages() const {
    uint64_t pages = 0;
    for (const Table& table : tables) pages += table.held().size();
    return pages;
  }
};

// One name's sequences.
using SequenceTable = std::unordered_map<SequenceId, Sequence>;

// Null if there is none.
inline const Sequence* find(const SequenceTable& sequences, SequenceId id) {
  const auto found = sequences.find(id);
  return found == sequences.end() ? nullptr : &found->second;
}

// 0 if there is no such sequence, or it is in the scheduler's pages.
inline uint32_t length_of(const SequenceTable& sequences, SequenceId id, uint32_t layer) {
  const Sequence* sequence = find(sequences, id);
  return sequence && layer < sequence->lengths.size() ? sequence->lengths[layer] : 0;
}

// The position of a row that is `at_end`, in a layer of that length.
inline uint32_t position_at_end(const Row& row, uint32_t length, bool appends) {
  return appends ? length : length - std::min(length, row.tokens);
}

}  // namespace attnd
