// What the SequenceKeeper does for steps and reads.
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "attnd/runtime/cache/sequence_table.h"

namespace attnd {
namespace {

uint64_t end_of(const Row& row) { return uint64_t{row.position} + row.tokens; }

// Saved caches have these digests, so they must stay as they are.
Rotary rotary_of(const Step& step) {
  if (!step.q && !step.options.rope) return kUnknownRotary;
  const Rope rope = step.options.rope.value_or(Rope{});
  const uint64_t seed =
      rope.inv_freq.empty() ? 0 : uint64_t{std::bit_cast<uint32_t>(rope.magnitude)} << 1 | (rope.interleaved ? 1 : 0);
  return XXH3_64bits_withSeed(rope.inv_freq.data(), rope.inv_freq.size_bytes(), seed) | 1;
}

}  // namespace

// How a call uses a row: it reads from `first` to the row's end, and may write the row's tokens.
struct SequenceKeeper::Access {
  uint32_t first;
  bool writes;
};

// A non-empty row, beside its sequence as it is before the step.
struct SequenceKeeper::Claim {
  const Row& row;
  size_t index;
  const Sequence* sequence;  // null if there is none yet

  bool in_scheduler_pages() const { return sequence ? sequence->in_scheduler_pages() : row.page_table.has_value(); }
  size_t entries_before() const { return sequence ? sequence->tables[0].size() : 0; }

  // The scheduler's table, with the row's changes.
  size_t kept() const { return std::min<size_t>(entries_before(), row.page_table ? row.page_table->keep : SIZE_MAX); }
  size_t entries() const { return kept() + (row.page_table ? row.page_table->pages.size() : 0); }
  PageId entry(size_t i) const { return i < kept() ? sequence->tables[0].pages[i] : row.page_table->pages[i - kept()]; }

  Objection check_kind() const {
    if (row.page_table && !in_scheduler_pages()) {
      return malformed("rows[{}].page_table is set, but sequence {} is in the daemon's pages", index, row.sequence);
    }
    if ((row.rewind || row.skips) && in_scheduler_pages()) {
      return malformed("rows[{}].{} is set, but sequence {} is in the scheduler's pages", index,
                       row.rewind ? "rewind" : "skips", row.sequence);
    }
    if (row.at_end && in_scheduler_pages()) {
      return malformed("rows[{}] has no position, but a sequence in the scheduler's pages has no length", index);
    }
    return {};
  }
};

// What an append does to one of its sequence's tables: it keeps entries [first, kept), and writes [begin, end).
struct SequenceKeeper::Change {
  uint32_t first;
  uint32_t kept;
  uint32_t begin;
  uint32_t end;
};

std::vector<SequenceKeeper::Claim> SequenceKeeper::claims_of(const SequenceTable& sequences, const Step& step) {
  std::vector<Claim> claims;
  claims.reserve(step.rows.size());
  for (size_t i = 0; i < step.rows.size(); ++i) {
    if (step.rows[i].tokens > 0) claims.push_back({step.rows[i], i, find(sequences, step.rows[i].sequence)});
  }
  return claims;
}

Objection SequenceKeeper::check(const SequenceTable& sequences, const Step& step, const Reservation& own) const {
  const std::vector<Claim> claims = claims_of(sequences, step);
  const Rotary rotary = rotary_of(step);
  const bool may_differ = step.cache_scales && page_scales_.may_differ(step.layer, *step.cache_scales);
  const PageScales::Writes writes = may_differ ? writes_of(claims, step) : PageScales::Writes();
  Objection objection;
  for (const Claim& claim : claims) {
    if (auto wrong_kind = claim.check_kind()) return wrong_kind;
    if (step.late_positions && !claim.in_scheduler_pages()) {
      return malformed("late_positions is set, but rows[{}] is not in the scheduler's pages", claim.index);
    }
    if (claim.sequence && claim.sequence->is_adopted && (claim.row.position > 0 || !step.k) &&
        differ(claim.sequence->encoding[step.layer].rotary, rotary)) {
      return malformed(
          "options.rope is not the setting with which the adopted tokens of sequence {} were written in layer {}",
          claim.row.sequence, step.layer);
    }
    if (claim.in_scheduler_pages() && is_restoring_scheduler_pages) {
      objection = first_of(objection, refuse(Reason::kNoSlots, "the scheduler's pages are being restored"));
    }
    if (auto found = check_position(claim, step)) {
      objection = first_of(objection, found);
    } else if (step.cache_scales) {
      const abi::Window window = window_of(cache_.layer(step.layer), step.options.window);
      const uint32_t first = step.q ? window.first_seen(claim.row.position) : claim.row.position;
      const Access access{first, step.k.has_value()};
      if (auto wrong_scales = check_scales(claim, step.layer, *step.cache_scales, access, writes)) return wrong_scales;
    }
  }
  if (step.k && !step.late_positions) objection = first_of(objection, check_slots_differ(claims));
  return objection ? objection : check_room(room_for(claims, step), own.value_or(Room{}));
}

// Only stored pages can stand in a step's way once it is checked.
Hindrance SequenceKeeper::prepare(SequenceTable& sequences, const Step& step, const Reservation& own) {
  if (store_.stored().end() == kNotStored + 1) return {};
  const std::vector<Claim> claims = claims_of(sequences, step);
  std::vector<SequenceId> absent;
  for (const auto& [row, index, sequence] : claims) {
    if (sequence && !is_in_pool(*sequence)) absent.push_back(row.sequence);
  }
  if (!absent.empty()) {
    // What their windows give back is known only once they are in the pool.
    const Room more = groups_.has_windows() ? Room{} : room_for(claims, step);
    if (auto hindrance = bring_back(sequences, absent, more, own.value_or(Room{}))) return hindrance;
  }
  const Room room = room_for(claims, step);
  if (auto objection = check_room(room, own.value_or(Room{}))) return objection;
  return make_room(kPool, room.pages);
}

// An append takes its pages in every group whose table reaches its position, so that once a token's first layer is
// accepted, its others have room.
SequenceKeeper::Change SequenceKeeper::change_of(const Sequence* sequence, const Row& row, uint32_t layer,
                                                 uint8_t group) const {
  const uint32_t begin = row.position >> page_shift_;
  Change change{0, 0, begin, entries_for(end_of(row))};
  if (sequence) {
    change.first = sequence->tables[group].first;
    change.kept = sequence->tables[group].size();
  }
  if (sequence && row.rewind) {
    uint64_t longest = end_of(row);
    for (uint32_t other = 0; other < cache_.layers; ++other) {
      if (other != layer) longest = std::max<uint64_t>(longest, sequence->lengths[other]);
    }
    change.kept = std::min(change.kept, entries_for(longest));
  }
  if (group == groups_.group_of(layer) && groups_[group].window.hides_any()) {
    const bool skips = row.position > (sequence ? sequence->lengths[layer] : 0);
    if (skips) return {begin, std::max(begin, change.kept), begin, change.end};
    uint32_t first = groups_[group].window.first_seen(row.position) >> page_shift_;
    for (const uint32_t other : groups_[group].layers) {
      if (first <= change.first) break;
      if (other != layer) first = std::min(first, sequence->seen_from[other] >> page_shift_);
    }
    change.first = std::max(change.first, first);
  }
  change.begin = std::max(begin, change.first);
  if (begin > change.kept || change.begin >= change.end) change.begin = change.end = change.kept;
  return change;
}

// Plays `apply` through on the holder counts alone. A stored page is not unused as soon as it is let go, so that is not
// counted. Of a sequence that is swapped out, only the new pages are.
Room SequenceKeeper::room_for(std::span<const Claim> claims, const Step& step) const {
  std::unordered_map<PageId, uint32_t> left;  // how many holders have let go of a shared page
  const auto is_last_holder = [&](PageId page) {
    return store_.is_writable(page) || (store_.stored_as(page) == kNotStored && ++left[page] == store_.holders(page));
  };
  const auto for_each_change = [&](auto visit) {
    for (const Claim& claim : claims) {
      if (!step.k || claim.in_scheduler_pages()) continue;
      for (uint8_t group = 0; group < groups_.size(); ++group)
        visit(claim.sequence, group, change_of(claim.sequence, claim.row, step.layer, group));
    }
  };

  Room room;
  bool may_let_go = groups_.has_windows();
  for (const Claim& claim : claims) {
    may_let_go |= claim.row.rewind;
    room.sequences += claim.sequence == nullptr;
    if (claim.in_scheduler_pages())
      room.entries += static_cast<int64_t>(claim.entries()) - static_cast<int64_t>(claim.entries_before());
  }
  if (may_let_go) {
    for_each_change([&](const Sequence* sequence, uint8_t group, const Change& change) {
      if (!sequence || sequence->is_swapped) return;
      const Table& table = sequence->tables[group];
      for (size_t i = change.kept; i < table.size(); ++i) room.pages[group] -= is_last_holder(table.pages[i]);
      for (size_t i = table.first; i < std::min<size_t>(change.first, table.size()); ++i)
        room.pages[group] -= is_last_holder(table.pages[i]);
    });
  }
  for_each_change([&](const Sequence* sequence, uint8_t group, const Change& change) {
    room.entries += int64_t{std::max(change.kept, change.end)} -
                    (sequence ? std::ssize(sequence->tables[group].pages.entries()) : 0);
    for (size_t i = change.begin; i < change.end; ++i) {
      room.pages[group] +=
          i >= change.kept || (!sequence->is_swapped && !is_last_holder(sequence->tables[group].pages[i]));
    }
  });
  return room;
}

Objection SequenceKeeper::check_position(const Claim& claim, const Step& step) const {
  const auto& [row, index, sequence] = claim;
  if (claim.in_scheduler_pages()) {
    if (row.page_table && row.page_table->keep > claim.entries_before()) {
      return refuse(Reason::kBadPosition, "rows[{}].page_table.keep is {}, but the table has {} entries", index,
                    row.page_table->keep, claim.entries_before());
    }
    if (end_of(row) <= claim.entries() * cache_.page_size) return {};
    return refuse(Reason::kBadPosition, "rows[{}].position + tokens is {}, but its table covers {}", index, end_of(row),
                  claim.entries() * cache_.page_size);
  }
  if (row.skips && row.position > (sequence ? sequence->lengths[step.layer] : 0)) return {};
  if (!sequence) {
    if (step.k && row.position == 0) return {};
    return no_sequence(fmt::format("rows[{}].sequence", index).c_str(), row.sequence);
  }
  const uint32_t length = sequence->lengths[step.layer];
  if (row.at_end && sequence->is_orphan) {
    return refuse(Reason::kBadPosition,
                  "rows[{}] has no position, but sequence {} is left from a client that did not detach: release it, or "
                  "give position {} to carry on",
                  index, row.sequence, position_at_end(row, length, step.k.has_value()));
  }
  if (!step.k) {
    if (end_of(row) <= length) {
      const auto check = step.q ? &SequenceKeeper::check_seen : &SequenceKeeper::check_held;
      return (this->*check)(*sequence, row.sequence, step.layer, row.position, "the row");
    }
    return refuse(Reason::kBadPosition, "rows[{}].position + tokens is {}, but sequence {} has {} tokens in layer {}",
                  index, end_of(row), row.sequence, length, step.layer);
  }
  if (row.position == length && !step.q) return {};
  if (row.position == length || (row.rewind && row.position < length))
    return check_seen(*sequence, row.sequence, step.layer, row.position, row.rewind ? "the rewind" : "the row");
  return refuse(Reason::kBadPosition,
                "rows[{}].position is {}, but sequence {} has {} tokens in layer {}: append there, or rewind below",
                index, row.position, row.sequence, length, step.layer);
}

// Tokens that are written from the start of a layer, or of a scheduler's page, give it their scales.
Objection SequenceKeeper::check_scales(const Claim& claim, uint32_t layer, const CacheScales& scales, Access access,
                                       const PageScales::Writes& writes) const {
  const Row& row = claim.row;
  const auto mismatch = [&](const CacheScales& own) {
    return malformed("cache_scales is ({}, {}), but sequence {} has tokens in layer {} that were written with ({}, {})",
                     scales.k, scales.v, row.sequence, layer, own.k, own.v);
  };
  if (!claim.in_scheduler_pages()) {
    if (!claim.sequence) return {};
    const uint32_t first_held = claim.sequence->tables[groups_.group_of(layer)].first << page_shift_;
    const bool starts = access.writes && (row.position <= first_held || row.position > claim.sequence->lengths[layer]);
    const CacheScales own = {claim.sequence->encoding[layer].k_scale, claim.sequence->encoding[layer].v_scale};
    return starts || !differ(own, scales) ? Objection() : mismatch(own);
  }
  if (!page_scales_.may_differ(layer, scales)) return {};
  const uint64_t page_size = cache_.page_size;
  for (uint64_t i = access.first / page_size; i * page_size < end_of(row); ++i) {
    const PageScales::Page page = page_scales_.at(layer, claim.entry(i), writes);
    if (page.is_read_by(scales, std::min(end_of(row) - i * page_size, page_size))) continue;
    if (differ({page.k, page.v}, scales)) return mismatch({page.k, page.v});
    return malformed(
        "page {} has only {} slots in layer {} that were written with these cache_scales, and then older ones",
        claim.entry(i), page.slots, layer);
  }
  return {};
}

// A late position may be anywhere, so it takes only unwritten pages for these scales.
PageScales::Writes SequenceKeeper::writes_of(std::span<const Claim> claims, const Step& step) const {
  const uint64_t page_size = cache_.page_size;
  PageScales::Writes writes;
  for (const Claim& claim : claims) {
    if (!step.k || !claim.in_scheduler_pages()) continue;
    const uint64_t end = std::min(end_of(claim.row), claim.entries() * page_size);
    for (uint64_t at = step.late_positions ? 0 : claim.row.position; at < end; at += page_size - at % page_size) {
      const PageId id = claim.entry(at / page_size);
      PageScales::Page page = page_scales_.at(step.layer, id, writes);
      if (step.late_positions && page.k != 0) continue;
      page.write(*step.cache_scales, at % page_size, std::min(at % page_size + end - at, page_size));
      writes[id] = page;
    }
  }
  return writes;
}

Objection SequenceKeeper::check_slots_differ(std::span<const Claim> claims) const {
  const uint64_t page_size = cache_.page_size;
  std::vector<std::pair<uint64_t, uint64_t>> runs;  // of slots, numbered through the pool
  for (const Claim& claim : claims) {
    if (!claim.in_scheduler_pages()) continue;
    const uint64_t end = std::min(end_of(claim.row), claim.entries() * page_size);
    for (uint64_t position = claim.row.position; position < end;) {
      const uint64_t slot = claim.entry(position / page_size) * page_size + position % page_size;
      const uint64_t count = std::min(end - position, page_size - position % page_size);
      runs.emplace_back(slot, slot + count);
      position += count;
    }
  }
  std::ranges::sort(runs);
  const auto clash = std::ranges::adjacent_find(runs, [](auto a, auto b) { return b.first < a.second; });
  if (clash == runs.end()) return {};
  return malformed("rows write slot {} of page {} twice, but no two tokens of a step may share a slot",
                   clash[1].first % page_size, clash[1].first / page_size);
}

Copies SequenceKeeper::apply(SequenceTable& sequences, const Step& step) {
  if (step.cache_scales && cache_.scheduler_pages > 0) {
    page_scales_.apply(step.layer, *step.cache_scales, writes_of(claims_of(sequences, step), step));
  }
  // Pages are let go before any is taken, so that a full pool can serve a step that rewinds or moves its window.
  const auto now = std::chrono::steady_clock::now();
  std::vector<std::pair<Sequence*, const Row*>> growing;
  std::vector<Change> changes;  // by group, for each of those
  growing.reserve(step.rows.size());
  changes.reserve(step.rows.size() * groups_.size());
  for (const Row& row : step.rows) {
    if (row.tokens == 0) continue;
    Sequence& sequence = find_or_start(sequences, row);
    sequence.is_orphan = false;
    sequence.last_used = now;
    if (row.page_table) replace_entries(sequence, *row.page_table);
    if (!step.k || sequence.in_scheduler_pages()) continue;
    growing.emplace_back(&sequence, &row);
    uint32_t most_kept = 0;
    for (uint8_t group = 0; group < groups_.size(); ++group)
      most_kept = std::max(most_kept, changes.emplace_back(change_of(&sequence, row, step.layer, group)).kept);
    if (row.rewind) truncate(sequence, most_kept);
    const uint8_t own = groups_.group_of(step.layer);
    advance(sequence.tables[own], changes[changes.size() - groups_.size() + own].first);
  }

  Copies copies;
  const Rotary rotary = rotary_of(step);
  auto change = changes.begin();
  for (const auto& [sequence, row] : growing) {
    for (uint8_t group = 0; group < groups_.size(); ++group, ++change)
      make_writable(sequence->tables[group], group, change->begin, change->end, copies);
    finish_append(*sequence, *row, step, rotary);
  }
  let_go_of_stored_sources(copies);
  return copies;
}

void SequenceKeeper::finish_append(Sequence& sequence, const Row& row, const Step& step, Rotary rotary) {
  const LayerGroup& group = groups_[groups_.group_of(step.layer)];
  if (row.position > sequence.lengths[step.layer]) {
    for (const uint32_t layer : group.layers) {
      sequence.lengths[layer] = std::max(sequence.lengths[layer], row.position);
      sequence.seen_from[layer] = std::max(sequence.seen_from[layer], row.position);
    }
  }
  set_length(sequence, step.layer, row.position);
  sequence.seen_from[step.layer] = group.window.first_seen(row.position);
  set_length(sequence, step.layer, end_of(row));

  LayerEncoding& encoding = sequence.encoding[step.layer];
  if (step.cache_scales) encoding = {step.cache_scales->k, step.cache_scales->v, encoding.rotary};
  if (row.position == 0 || encoding.rotary == kUnknownRotary) encoding.rotary = rotary;
  uint32_t& change = sequence.rotary_changes[step.layer];
  if (differ(encoding.rotary, rotary)) change = std::min(change, row.position);
}

bool SequenceKeeper::is_intact(const SequenceTable& sequences, const Step& step, uint64_t version) const {
  return std::ranges::all_of(claims_of(sequences, step), [&](const Claim& claim) {
    const Sequence* sequence = claim.sequence;
    if (!sequence || !is_in_pool(*sequence)) return false;
    return (claim.in_scheduler_pages() ? sequence->tables[0].version : sequence->cut_at[step.layer]) <= version;
  });
}

// One of the engine's pages is copied before a second holder writes to it.
bool SequenceKeeper::writes_alone(const SequenceTable& sequences, const Step& step) const {
  if (!step.k || cache_.scheduler_pages == 0) return true;
  return !step.late_positions && std::ranges::all_of(claims_of(sequences, step), [&](const Claim& claim) {
    if (!claim.in_scheduler_pages()) return true;
    const auto written = claim.sequence->tables[0].pages.entries().first(entries_for(end_of(claim.row)));
    const auto is_alone = [&](PageId page) { return scheduler_holders_[page] == 1; };
    return std::ranges::all_of(written.subspan(claim.row.position >> page_shift_), is_alone);
  });
}

Sequence& SequenceKeeper::find_or_start(SequenceTable& sequences, const Row& row) {
  if (const auto found = sequences.find(row.sequence); found != sequences.end()) return found->second;
  Sequence sequence = row.page_table ? Sequence{.tables = std::vector<Table>(1)} : blank_sequence();
  sequence.lineage.id = next_lineage_++;
  insert(sequences, row.sequence, std::move(sequence));
  return sequences.at(row.sequence);
}

void SequenceKeeper::replace_entries(Sequence& sequence, const PageTable& update) {
  // A scheduler may send the same entries for every layer. They keep their version, and so their plan.
  Table& table = sequence.tables[0];
  const auto old = table.pages.entries().subspan(update.keep);
  const size_t same = std::ranges::mismatch(old, update.pages).in1 - old.begin();
  truncate(sequence, update.keep + same);
  const auto added = update.pages.subspan(same);
  if (added.empty()) return;
  for (const PageId page : added) handovers_ += scheduler_holders_[page]++ > 0;
  table.pages.write(table.size(), added);
  entries_ += added.size();
  table.version = ++versions_;
}

void SequenceKeeper::reserve(const SequenceTable& sequences, const Step& step, Reservation& own) {
  Room room = room_for(claims_of(sequences, step), step);
  for (int64_t& pages : room.pages) pages = std::max<int64_t>(pages, 0);
  room.entries = std::max<int64_t>(room.entries, 0);
  reserve(room, own);
}

void SequenceKeeper::reserve(const Room& room, Reservation& own) {
  cancel(own);
  own = room;
  reserved_ = reserved_ + *own;
}

void SequenceKeeper::cancel(Reservation& own) {
  if (own) reserved_ = reserved_ - *own;
  own.reset();
}

Objection SequenceKeeper::check(const SequenceTable& sequences, const CacheRead& read) const {
  const Sequence* sequence = find(sequences, read.sequence);
  if (!sequence) return no_sequence("sequence", read.sequence);
  if (read.to_end && sequence->in_scheduler_pages()) {
    return malformed("tokens is missing, but a sequence in the scheduler's pages has no length");
  }
  const Row row{.sequence = read.sequence, .position = read.position, .tokens = read.tokens};
  const uint64_t length =
      sequence->in_scheduler_pages() ? sequence->tables[0].size() << page_shift_ : sequence->lengths[read.layer];
  if (end_of(row) > length) {
    return refuse(Reason::kBadPosition, "position + tokens is {}, but sequence {} has {} tokens in layer {}",
                  end_of(row), read.sequence, length, read.layer);
  }
  if (read.tokens == 0) return {};
  if (auto freed = check_held(*sequence, read.sequence, read.layer, read.position, "the read")) return freed;
  if (!read.cache_scales) return {};
  return check_scales({row, 0, sequence}, read.layer, *read.cache_scales, {read.position, false});
}

}  // namespace attnd
