#include "attnd/runtime/cache/sequence_table.h"

#include <algorithm>
#include <utility>

#include "attnd/common/random.h"
#include "attnd/common/rounding.h"

namespace attnd {
namespace {

const Sequence* find(const SequenceTable& sequences, SequenceId id) {
  const auto found = sequences.find(id);
  return found == sequences.end() ? nullptr : &found->second;
}

uint64_t end_of(const Row& row) { return uint64_t{row.position} + row.tokens; }

Refusal no_sequence(const char* field, SequenceId id) {
  return refuse(Reason::kNoSequence, "{} is {}, but this name has no such sequence", field, id);
}

}  // namespace

uint32_t length_of(const SequenceTable& sequences, SequenceId id, uint32_t layer) {
  const Sequence* sequence = find(sequences, id);
  return sequence && layer < sequence->lengths.size() ? sequence->lengths[layer] : 0;
}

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
  size_t entries_before() const { return sequence ? sequence->table.size() : 0; }

  // The scheduler's table, with the row's changes.
  size_t kept() const { return std::min<size_t>(entries_before(), row.page_table ? row.page_table->keep : SIZE_MAX); }
  size_t entries() const { return kept() + (row.page_table ? row.page_table->pages.size() : 0); }
  PageId entry(size_t i) const { return i < kept() ? sequence->table[i] : row.page_table->pages[i - kept()]; }

  Objection check_kind() const {
    if (row.page_table && !in_scheduler_pages()) {
      return malformed("rows[{}].page_table is set, but sequence {} is in the daemon's pages", index, row.sequence);
    }
    if (row.rewind && in_scheduler_pages()) {
      return malformed("rows[{}].rewind is set, but sequence {} is in the scheduler's pages", index, row.sequence);
    }
    if (row.at_end && in_scheduler_pages()) {
      return malformed("rows[{}] has no position, but a sequence in the scheduler's pages has no length", index);
    }
    return {};
  }
};

SequenceKeeper::SequenceKeeper(const CacheConfig& cache, const Limits& limits)
    : cache_(cache),
      limits_(limits),
      pages_(cache.scheduler_pages, cache.pages - cache.scheduler_pages),
      scheduler_holders_(cache.scheduler_pages),
      page_scales_(cache.layers, cache.scheduler_pages),
      next_lineage_(random_word()) {}

// Steps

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
  const bool may_differ = step.cache_scales && page_scales_.may_differ(step.layer, *step.cache_scales);
  const PageScales::Writes writes = may_differ ? writes_of(claims, step) : PageScales::Writes();
  Objection objection;
  for (const Claim& claim : claims) {
    if (auto wrong_kind = claim.check_kind()) return wrong_kind;
    if (step.late_positions && !claim.in_scheduler_pages()) {
      return malformed("late_positions is set, but rows[{}] is not in the scheduler's pages", claim.index);
    }
    if (auto found = check_position(claim, step)) {
      objection = first_of(objection, found);
    } else if (step.cache_scales) {
      const uint32_t window = step.q ? step.options.window : 1;
      const uint32_t first = window == 0 ? 0 : claim.row.position - std::min(claim.row.position, window - 1);
      const Access access{first, step.k.has_value()};
      if (auto wrong_scales = check_scales(claim, step.layer, *step.cache_scales, access, writes)) return wrong_scales;
    }
  }
  if (step.k && !step.late_positions) objection = first_of(objection, check_slots_differ(claims));
  return objection ? objection : check_room(room_for(claims, step), own.value_or(Room{}));
}

Room SequenceKeeper::room_for(std::span<const Claim> claims, const Step& step) const {
  Room room{.pages = step.k ? pages_for(claims, step.layer) : 0};
  for (const Claim& claim : claims) {
    const bool grows = step.k && !claim.in_scheduler_pages();
    const size_t entries = grows ? entries_after(claim.sequence, claim.row, step.layer) : claim.entries();
    room.sequences += claim.sequence == nullptr;
    room.entries += static_cast<int64_t>(entries) - static_cast<int64_t>(claim.entries_before());
  }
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
    if (end_of(row) <= length) return {};
    return refuse(Reason::kBadPosition, "rows[{}].position + tokens is {}, but sequence {} has {} tokens in layer {}",
                  index, end_of(row), row.sequence, length, step.layer);
  }
  if (row.position == length || (row.rewind && row.position < length)) return {};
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
    const bool starts = access.writes && row.position == 0;
    if (starts || !differ(claim.sequence->scales[layer], scales)) return {};
    return mismatch(claim.sequence->scales[layer]);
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

// Plays `apply` through on the holder counts alone.
int64_t SequenceKeeper::pages_for(std::span<const Claim> claims, uint32_t layer) const {
  std::unordered_map<PageId, uint32_t> left;  // how many holders have let go of a shared page
  const auto is_last_holder = [&](PageId page) {
    return pages_.holders(page) == 1 || ++left[page] == pages_.holders(page);
  };
  int64_t needed = 0;
  for (const auto& [row, index, sequence] : claims) {
    if (!row.rewind || !sequence) continue;
    for (size_t i = entries_after(sequence, row, layer); i < sequence->table.size(); ++i) {
      needed -= is_last_holder(sequence->table[i]);
    }
  }
  for (const Claim& claim : claims) {
    if (claim.in_scheduler_pages()) continue;
    for (size_t i = claim.row.position / cache_.page_size; i * cache_.page_size < end_of(claim.row); ++i) {
      needed += i >= claim.entries_before() || !is_last_holder(claim.sequence->table[i]);
    }
  }
  return needed;
}

Objection SequenceKeeper::check_room(const Room& wanted, const Room& own) const {
  if (const int64_t available = free_pages() + own.pages; wanted.pages > available) {
    return refuse(Reason::kNoPages, "the rows need {} more pages, but {} are free", wanted.pages, available);
  }
  const Room more = reserved_ - own + wanted;
  if (sequences_ + more.sequences > limits_.sequences) {
    return refuse(Reason::kNoSlots, "the call makes {} sequences in all, but the limit is {}",
                  sequences_ + more.sequences, limits_.sequences);
  }
  if (entries_ + more.entries > limits_.table_entries) {
    return refuse(Reason::kNoSlots, "the call makes {} page table entries in all, but the limit is {}",
                  entries_ + more.entries, limits_.table_entries);
  }
  return {};
}

size_t SequenceKeeper::entries_after(const Sequence* sequence, const Row& row, uint32_t layer) const {
  uint64_t longest = end_of(row);
  if (sequence && !row.rewind) return std::max(sequence->table.size(), divide_up(longest, cache_.page_size));
  for (uint32_t other = 0; sequence && other < cache_.layers; ++other) {
    if (other != layer) longest = std::max<uint64_t>(longest, sequence->lengths[other]);
  }
  return divide_up(longest, cache_.page_size);
}

std::vector<PageCopy> SequenceKeeper::apply(SequenceTable& sequences, const Step& step) {
  if (step.cache_scales && cache_.scheduler_pages > 0) {
    page_scales_.apply(step.layer, *step.cache_scales, writes_of(claims_of(sequences, step), step));
  }
  // Pages are let go before any is taken, so that a full pool can serve a step that rewinds.
  std::vector<std::pair<Sequence*, const Row*>> growing;
  growing.reserve(step.rows.size());
  for (const Row& row : step.rows) {
    if (row.tokens == 0) continue;
    Sequence& sequence = find_or_start(sequences, row);
    sequence.is_orphan = false;
    if (row.page_table) replace_entries(sequence, *row.page_table);
    if (row.rewind) truncate(sequence, entries_after(&sequence, row, step.layer));
    if (step.k && !sequence.in_scheduler_pages()) growing.emplace_back(&sequence, &row);
  }
  std::vector<PageCopy> copies;
  for (const auto& [sequence, row] : growing) {
    make_writable(*sequence, *row, copies);
    set_length(*sequence, step.layer, row->position);
    set_length(*sequence, step.layer, end_of(*row));
    if (step.cache_scales) sequence->scales[step.layer] = {step.cache_scales->k, step.cache_scales->v};
  }
  return copies;
}

bool SequenceKeeper::is_intact(const SequenceTable& sequences, const Step& step, uint64_t version) {
  return std::ranges::all_of(claims_of(sequences, step), [&](const Claim& claim) {
    const Sequence* sequence = claim.sequence;
    return sequence && (claim.in_scheduler_pages() ? sequence->table_version : sequence->cut_at[step.layer]) <= version;
  });
}

// One of the engine's pages is copied before a second holder writes to it.
bool SequenceKeeper::writes_alone(const SequenceTable& sequences, const Step& step) const {
  if (!step.k || cache_.scheduler_pages == 0) return true;
  return !step.late_positions && std::ranges::all_of(claims_of(sequences, step), [&](const Claim& claim) {
    const size_t first = claim.row.position / cache_.page_size;
    const auto written = claim.sequence->table.entries().first(divide_up(end_of(claim.row), cache_.page_size));
    const auto is_alone = [&](PageId page) { return scheduler_holders_[page] == 1; };
    return !claim.in_scheduler_pages() || std::ranges::all_of(written.subspan(first), is_alone);
  });
}

Sequence& SequenceKeeper::find_or_start(SequenceTable& sequences, const Row& row) {
  const auto [found, is_new] = sequences.try_emplace(row.sequence);
  Sequence& sequence = found->second;
  if (!is_new) return sequence;
  ++sequences_;
  sequence.lineage.id = next_lineage_++;
  if (row.page_table) return sequence;
  sequence.lengths.resize(cache_.layers);
  sequence.cut_at.resize(cache_.layers, ++versions_);
  if (cache_.dtype == DType::kFP8) sequence.scales.resize(cache_.layers);
  return sequence;
}

void SequenceKeeper::set_length(Sequence& sequence, uint32_t layer, uint32_t length) {
  if (length < sequence.lengths[layer]) sequence.cut_at[layer] = ++versions_;
  sequence.lineage.changes += length != sequence.lengths[layer];
  sequence.lengths[layer] = length;
}

void SequenceKeeper::replace_entries(Sequence& sequence, const PageTable& update) {
  // A scheduler may send the same entries for every layer. They keep their version, and so their plan.
  const auto old = sequence.table.entries().subspan(update.keep);
  const size_t same = std::ranges::mismatch(old, update.pages).in1 - old.begin();
  truncate(sequence, update.keep + same);
  const auto added = update.pages.subspan(same);
  if (added.empty()) return;
  for (const PageId page : added) handovers_ += scheduler_holders_[page]++ > 0;
  sequence.table.write(sequence.table.size(), added);
  entries_ += added.size();
  sequence.table_version = ++versions_;
}

void SequenceKeeper::truncate(Sequence& sequence, size_t entries) {
  if (entries >= sequence.table.size()) return;
  for (const PageId page : sequence.table.entries().subspan(entries)) {
    sequence.in_scheduler_pages() ? static_cast<void>(--scheduler_holders_[page]) : pages_.let_go(page);
  }
  ++handovers_;
  entries_ -= sequence.table.size() - entries;
  sequence.table.truncate(entries);
  sequence.table_version = ++versions_;
}

void SequenceKeeper::make_writable(Sequence& sequence, const Row& row, std::vector<PageCopy>& copies) {
  const size_t first = row.position / cache_.page_size;
  const size_t end = divide_up(end_of(row), cache_.page_size);
  const auto held = sequence.table.entries().subspan(first, std::min(end, sequence.table.size()) - first);
  const auto is_shared = [&](PageId page) { return pages_.holders(page) > 1; };
  if (first + held.size() == end && std::ranges::none_of(held, is_shared)) return;

  std::vector<PageId> pages(held.begin(), held.end());
  for (PageId& page : pages) {
    if (!is_shared(page)) continue;
    const PageId shared = std::exchange(page, pages_.take());
    pages_.let_go(shared);
    ++handovers_;
    copies.push_back({shared, page});
  }
  for (; first + pages.size() < end; ++entries_) pages.push_back(pages_.take());
  sequence.table.write(first, pages);
  sequence.table_version = ++versions_;
}

// The other calls

void SequenceKeeper::reserve(const SequenceTable& sequences, const Step& step, Reservation& own) {
  const Room room = room_for(claims_of(sequences, step), step);
  cancel(own);
  own = Room{std::max<int64_t>(room.pages, 0), room.sequences, std::max<int64_t>(room.entries, 0)};
  reserved_ = reserved_ + *own;
}

void SequenceKeeper::cancel(Reservation& own) {
  if (own) reserved_ = reserved_ - *own;
  own.reset();
}

Objection SequenceKeeper::check(const SequenceTable& sequences, const Truncation& truncation) const {
  Objection objection;
  for (size_t i = 0; i < truncation.sequences.size(); ++i) {
    const SequenceId id = truncation.sequences[i];
    const Sequence* sequence = find(sequences, id);
    if (!sequence) {
      objection = first_of(objection, no_sequence("one of sequences", id));
    } else if (sequence->in_scheduler_pages()) {
      return malformed("sequence {} is in the scheduler's pages, where it has no length", id);
    } else if (const uint32_t held = sequence->lengths[truncation.layer]; truncation.lengths[i] > held) {
      objection = first_of(
          objection, refuse(Reason::kBadPosition, "lengths[{}] is {}, but sequence {} has {} tokens in layer {}", i,
                            truncation.lengths[i], id, held, truncation.layer));
    }
  }
  return objection;
}

void SequenceKeeper::apply(SequenceTable& sequences, const Truncation& truncation, Reservation& own) {
  const auto unused = [&] { return Room{.pages = pages_.free_pages(), .entries = -static_cast<int64_t>(entries_)}; };
  const Room before = unused();
  for (size_t i = 0; i < truncation.sequences.size(); ++i) {
    Sequence& sequence = sequences.at(truncation.sequences[i]);
    set_length(sequence, truncation.layer, truncation.lengths[i]);
    truncate(sequence, divide_up(std::ranges::max(sequence.lengths), cache_.page_size));
  }
  if (!own) return;
  const Room freed = unused() - before;
  own = *own + freed;
  reserved_ = reserved_ + freed;
}

uint64_t SequenceKeeper::readable(const Sequence& sequence, uint32_t layer) const {
  return sequence.in_scheduler_pages() ? sequence.table.size() * cache_.page_size : sequence.lengths[layer];
}

Objection SequenceKeeper::check(const SequenceTable& sequences, const CacheRead& read) const {
  const Sequence* sequence = find(sequences, read.sequence);
  if (!sequence) return no_sequence("sequence", read.sequence);
  if (read.to_end && sequence->in_scheduler_pages()) {
    return malformed("tokens is missing, but a sequence in the scheduler's pages has no length");
  }
  const Row row{.sequence = read.sequence, .position = read.position, .tokens = read.tokens};
  if (end_of(row) > readable(*sequence, read.layer)) {
    return refuse(Reason::kBadPosition, "position + tokens is {}, but sequence {} has {} tokens in layer {}",
                  end_of(row), read.sequence, readable(*sequence, read.layer), read.layer);
  }
  if (!read.cache_scales || read.tokens == 0) return {};
  return check_scales({row, 0, sequence}, read.layer, *read.cache_scales, {read.position, false});
}

Objection SequenceKeeper::check_fork(const SequenceTable& sequences, SequenceId source,
                                     std::span<const SequenceId> targets, std::optional<uint32_t> length) const {
  const Sequence* parent = find(sequences, source);
  if (!parent) return no_sequence("source", source);
  if (parent->in_scheduler_pages()) {
    return malformed("source {} is in the scheduler's pages, which are shared by repeating their ids", source);
  }
  for (const SequenceId target : targets) {
    if (sequences.contains(target)) return refuse(Reason::kSequenceExists, "target {} is already a sequence", target);
  }
  if (const uint32_t shortest = std::ranges::min(parent->lengths); length.value_or(0) > shortest) {
    return refuse(Reason::kBadPosition, "length is {}, but a layer of source {} has only {} tokens", *length, source,
                  shortest);
  }
  const size_t entries = length ? divide_up(*length, cache_.page_size) : parent->table.size();
  return check_room({.sequences = std::ssize(targets), .entries = static_cast<int64_t>(targets.size() * entries)});
}

void SequenceKeeper::fork(SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
                          std::optional<uint32_t> length) {
  Sequence child = sequences.at(source);
  child.is_orphan = false;
  std::ranges::fill(child.cut_at, ++versions_);
  if (length) {
    child.table.truncate(divide_up(*length, cache_.page_size));
    std::ranges::fill(child.lengths, *length);
    child.table_version = ++versions_;
  }
  for (const PageId page : child.table.entries()) pages_.share(page, targets.size());
  for (const SequenceId target : targets) {
    child.lineage = {next_lineage_++};
    sequences.emplace(target, child);
  }
  sequences_ += targets.size();
  entries_ += targets.size() * child.table.size();
}

void SequenceKeeper::transfer(SequenceTable& from, SequenceId id, SequenceTable& to, const Lineage& lineage) {
  Sequence& sequence = to.insert(from.extract(id)).position->second;
  ++handovers_;
  sequence.lineage = lineage;
  sequence.is_orphan = false;
  sequence.table_version = ++versions_;
  std::ranges::fill(sequence.cut_at, versions_);
}

void SequenceKeeper::release(SequenceTable& sequences, SequenceId id) {
  const auto found = sequences.find(id);
  if (found == sequences.end()) return;
  truncate(found->second, 0);
  sequences.erase(found);
  --sequences_;
}

void SequenceKeeper::release_all(SequenceTable& sequences) {
  while (!sequences.empty()) release(sequences, sequences.begin()->first);
}

}  // namespace attnd
