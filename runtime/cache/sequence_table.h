// Sequences' lengths and page tables: what the cache allows, and what each call does to it.
//
// Every call has a `check`, which changes nothing, and a second half, which cannot be refused. That is its atomicity.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "attnd/runtime/cache/page_list.h"
#include "attnd/runtime/cache/page_scales.h"
#include "attnd/runtime/cache/pages.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/refuse.h"
#include "attnd/runtime/step.h"

namespace attnd {

struct Sequence {
  PageList table;
  std::vector<uint32_t> lengths;    // by layer; empty in the scheduler's pages
  uint64_t table_version = 0;       // two tables with the same version have the same entries
  std::vector<uint64_t> cut_at;     // by layer: the cache's version when it was started, or last lost tokens
  std::vector<CacheScales> scales;  // by layer, on an FP8 cache: those of the tokens that it holds
  Lineage lineage;
  bool is_orphan = false;  // its client vanished, and no later one has shown that it knows of it

  bool in_scheduler_pages() const { return lengths.empty(); }
};

// One name's sequences.
using SequenceTable = std::unordered_map<SequenceId, Sequence>;

// 0 if there is no such sequence, or it is in the scheduler's pages.
uint32_t length_of(const SequenceTable& sequences, SequenceId id, uint32_t layer);

// The position of a row that is `at_end`, in a layer of that length.
inline uint32_t position_at_end(const Row& row, uint32_t length, bool appends) {
  return appends ? length : length - std::min(length, row.tokens);
}

// What a call takes of the cache. It is negative where the call gives some back.
struct Room {
  int64_t pages = 0;
  int64_t sequences = 0;
  int64_t entries = 0;

  Room operator+(const Room& more) const {
    return {pages + more.pages, sequences + more.sequences, entries + more.entries};
  }
  Room operator-(const Room& less) const {
    return {pages - less.pages, sequences - less.sequences, entries - less.entries};
  }
};

// The room that is kept for a name's next step.
using Reservation = std::optional<Room>;

// Keeps the books for all names' sequences. Calls must have passed `validate`, or at worst be over a limit.
// Rows that are `at_end` must have their positions.
class SequenceKeeper {
 public:
  SequenceKeeper(const CacheConfig& cache, const Limits& limits);

  uint32_t free_pages() const { return pages_.free_pages() - reserved_.pages; }
  uint64_t sequences() const { return sequences_; }
  uint64_t table_entries() const { return entries_; }
  uint64_t version() const { return versions_; }
  // Whether the step's rows still have the tokens and the tables that they had at that version.
  static bool is_intact(const SequenceTable& sequences, const Step& step, uint64_t version);

  // While this count stays the same, no page passes from one client to another, and none gains a second.
  uint64_t handovers() const { return handovers_; }
  // For when a name has a new client.
  void hand_over() { ++handovers_; }
  // Whether each page that the step has appended to is in only one entry of any table.
  bool writes_alone(const SequenceTable& sequences, const Step& step) const;

  Objection check(const SequenceTable& sequences, const Step& step, const Reservation& own = {}) const;
  // Returns the shared pages that must be copied before the step's appends.
  std::vector<PageCopy> apply(SequenceTable& sequences, const Step& step);

  // Each replaces `own`. The step must have passed its check.
  void reserve(const SequenceTable& sequences, const Step& step, Reservation& own);
  void cancel(Reservation& own);

  Objection check(const SequenceTable& sequences, const Truncation& truncation) const;
  void apply(SequenceTable& sequences, const Truncation& truncation, Reservation& own);

  Objection check(const SequenceTable& sequences, const CacheRead& read) const;

  Objection check_fork(const SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
                       std::optional<uint32_t> length) const;
  void fork(SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
            std::optional<uint32_t> length);
  // Only `from` may have that id.
  void transfer(SequenceTable& from, SequenceId id, SequenceTable& to, const Lineage& lineage);

  void release(SequenceTable& sequences, SequenceId id);
  void release_all(SequenceTable& sequences);

 private:
  struct Claim;
  struct Access;

  Objection check_position(const Claim& claim, const Step& step) const;
  Objection check_scales(const Claim& claim, uint32_t layer, const CacheScales& scales, Access access,
                         const PageScales::Writes& writes = {}) const;
  PageScales::Writes writes_of(std::span<const Claim> claims, const Step& step) const;
  Objection check_slots_differ(std::span<const Claim> claims) const;
  Objection check_room(const Room& wanted, const Room& own = {}) const;

  static std::vector<Claim> claims_of(const SequenceTable& sequences, const Step& step);
  Room room_for(std::span<const Claim> claims, const Step& step) const;
  int64_t pages_for(std::span<const Claim> claims, uint32_t layer) const;

  // The length of an engine-paged table once the row is appended.
  size_t entries_after(const Sequence* sequence, const Row& row, uint32_t layer) const;
  // What a sequence allows a row to read.
  uint64_t readable(const Sequence& sequence, uint32_t layer) const;

  Sequence& find_or_start(SequenceTable& sequences, const Row& row);
  void set_length(Sequence& sequence, uint32_t layer, uint32_t length);
  void replace_entries(Sequence& sequence, const PageTable& update);
  void truncate(Sequence& sequence, size_t entries);
  void make_writable(Sequence& sequence, const Row& row, std::vector<PageCopy>& copies);

  CacheConfig cache_;
  Limits limits_;
  PageAllocator pages_;
  std::vector<uint64_t> scheduler_holders_;  // by page of the scheduler's: the entries that have it
  PageScales page_scales_;
  uint64_t sequences_ = 0;
  uint64_t entries_ = 0;
  Room reserved_;  // by all names
  uint64_t versions_ = 0;
  uint64_t handovers_ = 0;
  uint64_t next_lineage_;  // from a random start, so that no two daemons give the same
};

}  // namespace attnd
