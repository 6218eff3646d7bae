// Sequences' lengths and page tables: what the cache allows, and what each call does to it.
//
// Every call has a `check`, which changes nothing, and a second half, which cannot be refused. That is its atomicity.
// Between them, a call that touches pages has them brought to the pool, and has room made there. That changes only
// which tier pages are in, and what the prefix cache has.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "attnd/runtime/cache/page_scales.h"
#include "attnd/runtime/cache/page_store.h"
#include "attnd/runtime/cache/sequence.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/refuse.h"
#include "attnd/runtime/step.h"

namespace attnd {

// What a call takes of the cache. It is negative where the call gives some back.
struct Room {
  PageCounts pages;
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

// What keeps a call from going ahead: an objection, or copies between the tiers, after which it is checked again.
struct Hindrance {
  Hindrance(Objection why = {}) : objection(std::move(why)) {}  // NOLINT(google-explicit-constructor)
  Hindrance(Refusal why) : objection(std::move(why)) {}         // NOLINT(google-explicit-constructor)

  static Hindrance until(uint64_t move) {
    Hindrance hindrance;
    hindrance.awaited_move = move;
    return hindrance;
  }
  explicit operator bool() const { return objection || awaited_move != 0; }

  Objection objection;
  uint64_t awaited_move = 0;
};

// What must be copied within the pool, in this order, before a call is done. Either is by group, or empty.
struct Copies {
  std::vector<std::vector<PageCopy>> pages;
  std::vector<std::vector<std::vector<SlotCopy>>> slots;  // a list for each sequence
};

Refusal no_sequence(const char* field, SequenceId id);

// Keeps the books for all names' sequences. Calls must have passed `validate`, or at worst be over a limit.
// Rows that are `at_end` must have their positions.
class SequenceKeeper {
 public:
  // The cache's size must be filled in.
  SequenceKeeper(const CacheConfig& cache, const Limits& limits);

  const LayerGroups& groups() const { return groups_; }
  PageStore& store() { return store_; }
  PageScales& page_scales() { return page_scales_; }
  // How many more pages every group could take at once.
  uint32_t free_pages() const;
  std::vector<GroupInfo> describe_groups() const;
  SequenceInfo describe(SequenceId id, const Sequence& sequence) const;
  uint64_t sequences() const { return sequences_; }
  uint64_t table_entries() const { return entries_; }
  uint64_t version() const { return versions_; }
  Objection check_room(const Room& wanted, const Room& own = {}) const;

  // While this count stays the same, no page passes from one client to another, and none gains a second.
  uint64_t handovers() const { return handovers_; }
  // For when a name has a new client.
  void hand_over() { ++handovers_; }

  // Steps, in sequence_steps.cc.
  Objection check(const SequenceTable& sequences, const Step& step, const Reservation& own = {}) const;
  Hindrance prepare(SequenceTable& sequences, const Step& step, const Reservation& own = {});
  Copies apply(SequenceTable& sequences, const Step& step);
  // Each replaces `own`. The step must have been prepared.
  void reserve(const SequenceTable& sequences, const Step& step, Reservation& own);
  void reserve(const Room& room, Reservation& own);
  void cancel(Reservation& own);
  // Whether the step's rows still have the tokens and the tables that they had at that version.
  bool is_intact(const SequenceTable& sequences, const Step& step, uint64_t version) const;
  // Whether each page that the step has appended to is in only one entry of any table.
  bool writes_alone(const SequenceTable& sequences, const Step& step) const;

  // The other changes, in sequence_table.cc.
  Objection check(const SequenceTable& sequences, const Truncation& truncation) const;
  void apply(SequenceTable& sequences, const Truncation& truncation, Reservation& own);

  Objection check(const SequenceTable& sequences, std::span<const KeptPath> paths) const;
  Hindrance prepare(SequenceTable& sequences, std::span<const KeptPath> paths);
  Copies apply(SequenceTable& sequences, std::span<const KeptPath> paths);

  Objection check(const SequenceTable& sequences, const CacheRead& read) const;

  Objection check_fork(const SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
                       std::optional<uint32_t> length) const;
  void fork(SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
            std::optional<uint32_t> length);
  // The sequence becomes one more holder of its pages.
  void insert(SequenceTable& sequences, SequenceId id, Sequence sequence);
  // Only `from` may have that id.
  void transfer(SequenceTable& from, SequenceId id, SequenceTable& to, const Lineage& lineage);

  void release(SequenceTable& sequences, SequenceId id);
  void release_all(SequenceTable& sequences);

  // The prefix cache and the host tier, in sequence_storage.cc.
  // Refuses any that is missing, or in the scheduler's pages.
  static Objection check_own_pages(const SequenceTable& sequences, std::span<const SequenceId> ids, const char* field);
  // It passes over those that are missing, and is refused unless the pool also has room for `more`.
  Hindrance bring_back(SequenceTable& sequences, std::span<const SequenceId> ids, const Room& more = {},
                       const Room& own = {});
  Hindrance prepare_swap_out(const SequenceTable& sequences, std::span<const SequenceId> ids);
  void swap_out(SequenceTable& sequences, std::span<const SequenceId> ids);

  // Returns how many of its tokens are published.
  uint32_t publish(Sequence& sequence, std::span<const PageKey> keys);
  // The longest prefix that is published, as a sequence whose tables have StoredIds, and which holds nothing.
  Sequence find_prefix(std::span<const PageKey> keys) const;
  Hindrance prepare_adoption(const Sequence& prefix);
  void adopt(SequenceTable& sequences, SequenceId id, Sequence prefix);

  // Whether a row has ever had a table, and whether new ones are refused while their pages are restored.
  bool has_used_scheduler_pages = false;
  bool is_restoring_scheduler_pages = false;

 private:
  struct Claim;
  struct Access;
  struct Change;

  Objection check_position(const Claim& claim, const Step& step) const;
  Objection check_scales(const Claim& claim, uint32_t layer, const CacheScales& scales, Access access,
                         const PageScales::Writes& writes = {}) const;
  PageScales::Writes writes_of(std::span<const Claim> claims, const Step& step) const;
  Objection check_slots_differ(std::span<const Claim> claims) const;
  // Refuses `what` if the layer has freed that position.
  Objection check_held(const Sequence& sequence, SequenceId id, uint32_t layer, uint32_t position,
                       const char* what) const;
  // The same for what a token at that position sees.
  Objection check_seen(const Sequence& sequence, SequenceId id, uint32_t layer, uint32_t position,
                       const char* what) const;

  static std::vector<Claim> claims_of(const SequenceTable& sequences, const Step& step);
  Room room_for(std::span<const Claim> claims, const Step& step) const;
  Change change_of(const Sequence* sequence, const Row& row, uint32_t layer, uint8_t group) const;
  void finish_append(Sequence& sequence, const Row& row, const Step& step, Rotary rotary);
  PageCounts pages_for(const SequenceTable& sequences, std::span<const KeptPath> paths) const;

  bool is_in_pool(const Sequence& sequence) const {
    return !sequence.is_swapped && sequence.ready_after <= store_.finished_moves();
  }
  Hindrance make_room(Tier tier, const PageCounts& pages);
  // For the pages of sequences whose tables have StoredIds, and for `more`.
  Hindrance make_room_for(std::span<const Sequence* const> stored, const Room& more, const Room& own);
  void move_to_pool(Sequence& sequence);

  uint32_t entries_for(uint64_t tokens) const { return (tokens + cache_.page_size - 1) >> page_shift_; }
  Sequence blank_sequence() const;
  // As `insert`, for one that holds its pages already.
  void enter(SequenceTable& sequences, SequenceId id, Sequence sequence);
  Sequence& find_or_start(SequenceTable& sequences, const Row& row);
  void set_length(Sequence& sequence, uint32_t layer, uint32_t length);
  void replace_entries(Sequence& sequence, const PageTable& update);
  // These let go of a table's last entries, of those that no layer's length reaches, and of its first.
  void truncate(Sequence& sequence, size_t entries);
  void fit_tables(Sequence& sequence) { truncate(sequence, entries_for(std::ranges::max(sequence.lengths))); }
  void advance(Table& table, uint32_t first);
  // Gives the table pages of its own for entries [first, end). The caller must let go of those in `copies` that are
  // stored.
  void make_writable(Table& table, uint8_t group, size_t first, size_t end, Copies& copies);
  void let_go_of_stored_sources(const Copies& copies);

  CacheConfig cache_;
  Limits limits_;
  uint32_t page_shift_;
  LayerGroups groups_;
  PageStore store_;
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
