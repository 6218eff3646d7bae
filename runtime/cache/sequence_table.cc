#include "attnd/runtime/cache/sequence_table.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "attnd/common/random.h"

namespace attnd {
namespace {

// How many of a path's first tokens are in their places already.
uint32_t in_place(const KeptPath& path) {
  uint32_t count = 0;
  while (count < path.tokens.size() && path.tokens[count] == count) ++count;
  return count;
}

}  // namespace

Refusal no_sequence(const char* field, SequenceId id) {
  return refuse(Reason::kNoSequence, "{} is {}, but this name has no such sequence", field, id);
}

SequenceKeeper::SequenceKeeper(const CacheConfig& cache, const Limits& limits)
    : cache_(cache),
      limits_(limits),
      page_shift_(std::countr_zero(cache.page_size)),
      groups_(cache),
      store_(cache, groups_),
      scheduler_holders_(cache.scheduler_pages),
      page_scales_(cache.layers, cache.scheduler_pages),
      next_lineage_(random_word()) {}

uint32_t SequenceKeeper::free_pages() const {
  PageCounts one_of_each;
  one_of_each.fill(1);
  return store_.tier(kPool).count_free(one_of_each, reserved_.pages);
}

std::vector<GroupInfo> SequenceKeeper::describe_groups() const {
  const PageAllocator& pool = store_.tier(kPool);
  std::vector<GroupInfo> list;
  for (uint32_t i = 0; i < groups_.size(); ++i) {
    list.push_back({groups_[i].shape, groups_[i].layers, groups_[i].page_bytes, static_cast<uint64_t>(pool.in_use()[i]),
                    pool.count_free(PageCounts::one_of(i), reserved_.pages)});
  }
  return list;
}

SequenceInfo SequenceKeeper::describe(SequenceId id, const Sequence& sequence) const {
  const auto idle = std::chrono::steady_clock::now() - sequence.last_used;
  SequenceInfo info{.id = id,
                    .lengths = sequence.lengths,
                    .pages = static_cast<uint32_t>(sequence.held_pages()),
                    .lineage = sequence.lineage,
                    .swapped = sequence.is_swapped,
                    .idle = std::chrono::duration_cast<std::chrono::milliseconds>(idle)};
  for (uint32_t layer = 0; layer < sequence.lengths.size(); ++layer) {
    const LayerEncoding& encoding = sequence.encoding[layer];
    if (cache_.dtype == DType::kFP8) info.scales.push_back({encoding.k_scale, encoding.v_scale});
    if (groups_.has_windows()) info.firsts.push_back(sequence.tables[groups_.group_of(layer)].first << page_shift_);
  }
  return info;
}

Objection SequenceKeeper::check_room(const Room& wanted, const Room& own) const {
  const Room more = reserved_ - own + wanted;
  if (const PageAllocator& pool = store_.tier(kPool); !pool.has_free(more.pages)) {
    PageCounts each;
    std::ranges::transform(wanted.pages, each.begin(), [](int64_t pages) { return pages > 0; });
    return refuse(Reason::kNoPages, "the rows need {} more pages, but {} are free", std::ranges::max(wanted.pages),
                  pool.count_free(each, (reserved_ - own).pages));
  }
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

Objection SequenceKeeper::check_held(const Sequence& sequence, SequenceId id, uint32_t layer, uint32_t position,
                                     const char* what) const {
  const uint32_t first = sequence.tables[groups_.group_of(layer)].first << page_shift_;
  if (position >= first) return {};
  return refuse(Reason::kBadPosition,
                "{} needs position {} of sequence {}, but the window of layer {} has freed all before {}", what,
                position, id, layer, first);
}

Objection SequenceKeeper::check_seen(const Sequence& sequence, SequenceId id, uint32_t layer, uint32_t position,
                                     const char* what) const {
  return check_held(sequence, id, layer, groups_[groups_.group_of(layer)].window.first_seen(position), what);
}

// Tables

Sequence SequenceKeeper::blank_sequence() const {
  return {.tables = std::vector<Table>(groups_.size()),
          .lengths = std::vector<uint32_t>(cache_.layers),
          .seen_from = std::vector<uint32_t>(cache_.layers),
          .encoding = Encoding(cache_.layers),
          .rotary_changes = std::vector(cache_.layers, kNoChange)};
}

void SequenceKeeper::insert(SequenceTable& sequences, SequenceId id, Sequence sequence) {
  has_used_scheduler_pages |= sequence.in_scheduler_pages();
  for (const Table& table : sequence.tables) {
    for (const PageId page : table.held()) {
      if (sequence.in_scheduler_pages()) {
        handovers_ += scheduler_holders_[page]++ > 0;
      } else {
        sequence.is_swapped ? store_.share_on_host(page) : store_.share(page);
      }
    }
  }
  enter(sequences, id, std::move(sequence));
}

void SequenceKeeper::enter(SequenceTable& sequences, SequenceId id, Sequence sequence) {
  sequence.cut_at.assign(sequence.lengths.size(), ++versions_);
  sequence.last_used = std::chrono::steady_clock::now();
  for (Table& table : sequence.tables) {
    table.version = ++versions_;
    entries_ += table.size();
  }
  ++sequences_;
  sequences.emplace(id, std::move(sequence));
}

void SequenceKeeper::set_length(Sequence& sequence, uint32_t layer, uint32_t length) {
  if (length < sequence.lengths[layer]) {
    sequence.cut_at[layer] = ++versions_;
    const uint32_t first_seen = groups_[groups_.group_of(layer)].window.first_seen(length);
    sequence.seen_from[layer] = std::min(sequence.seen_from[layer], first_seen);
  }
  if (length <= sequence.rotary_changes[layer]) sequence.rotary_changes[layer] = kNoChange;
  sequence.lineage.changes += length != sequence.lengths[layer];
  sequence.lengths[layer] = length;
}

// The last entries go first, in all groups together, so that the leaves of a published prefix are evicted first.
void SequenceKeeper::truncate(Sequence& sequence, size_t entries) {
  size_t longest = 0;
  for (const Table& table : sequence.tables) longest = std::max(longest, table.size());
  for (size_t entry = longest; entry-- > entries;) {
    for (const Table& table : sequence.tables) {
      if (entry < table.first || entry >= table.size()) continue;
      if (sequence.in_scheduler_pages()) {
        --scheduler_holders_[table.pages[entry]];
      } else {
        sequence.is_swapped ? store_.let_go_on_host(table.pages[entry]) : store_.let_go(table.pages[entry]);
      }
    }
  }
  for (Table& table : sequence.tables) {
    if (entries >= table.size()) continue;
    ++handovers_;
    entries_ -= table.size() - entries;
    table.pages.truncate(entries);
    table.first = std::min<size_t>(table.first, entries);
    table.version = ++versions_;
  }
}

void SequenceKeeper::advance(Table& table, uint32_t first) {
  if (first <= table.first) return;
  for (const PageId page : table.held().first(std::min<size_t>(first, table.size()) - table.first)) store_.let_go(page);
  ++handovers_;
  table.first = first;
  if (first <= table.size()) return;
  entries_ += first - table.size();
  table.pages.write(table.size(), std::vector<PageId>(first - table.size()));
}

void SequenceKeeper::make_writable(Table& table, uint8_t group, size_t first, size_t end, Copies& copies) {
  const auto held = table.pages.entries().subspan(first, std::min(end, table.size()) - first);
  const auto is_writable = [&](PageId page) { return store_.is_writable(page); };
  if (first + held.size() == end && std::ranges::all_of(held, is_writable)) return;

  std::vector<PageId> pages(held.begin(), held.end());
  for (PageId& page : pages) {
    if (is_writable(page)) continue;
    const PageId source = std::exchange(page, store_.take(group));
    if (store_.stored_as(source) == kNotStored) store_.let_go(source);
    ++handovers_;
    copies.pages.resize(groups_.size());
    copies.pages[group].push_back({source, page});
  }
  for (; first + pages.size() < end; ++entries_) pages.push_back(store_.take(group));
  table.pages.write(first, pages);
  table.version = ++versions_;
}

// Such a page may lose its last holder, and must not be taken again by the call that copies it.
void SequenceKeeper::let_go_of_stored_sources(const Copies& copies) {
  for (const std::vector<PageCopy>& of_group : copies.pages) {
    for (const PageCopy& copy : of_group) {
      if (store_.stored_as(copy.from) != kNotStored) store_.let_go(copy.from);
    }
  }
}

// Calls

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
    } else if (truncation.lengths[i] < held) {
      objection = first_of(
          objection, check_seen(*sequence, id, truncation.layer, truncation.lengths[i], "a step after the truncation"));
    }
  }
  return objection;
}

void SequenceKeeper::apply(SequenceTable& sequences, const Truncation& truncation, Reservation& own) {
  const auto unused = [&] { return Room() - Room{store_.tier(kPool).in_use(), 0, static_cast<int64_t>(entries_)}; };
  const Room before = unused();
  for (size_t i = 0; i < truncation.sequences.size(); ++i) {
    Sequence& sequence = sequences.at(truncation.sequences[i]);
    set_length(sequence, truncation.layer, truncation.lengths[i]);
    fit_tables(sequence);
  }
  if (!own) return;
  const Room freed = unused() - before;
  own = *own + freed;
  reserved_ = reserved_ + freed;
}

Objection SequenceKeeper::check(const SequenceTable& sequences, std::span<const KeptPath> paths) const {
  Objection objection;
  for (const auto& [id, position, tokens] : paths) {
    if (auto wrong = check_own_pages(sequences, {&id, 1}, "a path's sequence")) {
      objection = first_of(objection, wrong);
      continue;
    }
    const Sequence& sequence = sequences.at(id);
    const uint64_t end = position + (tokens.empty() ? 0 : uint64_t{tokens.back()} + 1);
    for (uint32_t layer = 0; layer < cache_.layers && !objection; ++layer) {
      if (end > sequence.lengths[layer]) {
        objection = refuse(Reason::kBadPosition, "a path needs {} tokens, but sequence {} has {} in layer {}", end, id,
                           sequence.lengths[layer], layer);
      } else {
        objection = check_seen(sequence, id, layer, position, "the path");
      }
    }
  }
  return objection;
}

PageCounts SequenceKeeper::pages_for(const SequenceTable& sequences, std::span<const KeptPath> paths) const {
  PageCounts pages;
  for (const KeptPath& path : paths) {
    const uint32_t first = path.position + in_place(path);
    const uint32_t end = path.position + path.tokens.size();
    for (uint32_t group = 0; first < end && group < groups_.size(); ++group) {
      const Table& table = sequences.at(path.sequence).tables[group];
      for (uint32_t i = first >> page_shift_; i < entries_for(end); ++i)
        pages[group] += !store_.is_writable(table.pages[i]);
    }
  }
  return pages;
}

Hindrance SequenceKeeper::prepare(SequenceTable& sequences, std::span<const KeptPath> paths) {
  std::vector<SequenceId> ids(paths.size());
  std::ranges::transform(paths, ids.begin(), &KeptPath::sequence);
  if (auto hindrance = bring_back(sequences, ids)) return hindrance;
  const PageCounts pages = pages_for(sequences, paths);
  if (auto objection = check_room({pages})) return objection;
  return make_room(kPool, pages);
}

// No page is let go until all are taken, as the copies still read them.
Copies SequenceKeeper::apply(SequenceTable& sequences, std::span<const KeptPath> paths) {
  Copies copies;
  copies.slots.resize(groups_.size());
  for (const KeptPath& path : paths) {
    const uint32_t first = path.position + in_place(path);
    const uint32_t end = path.position + path.tokens.size();
    for (uint8_t group = 0; first < end && group < groups_.size(); ++group) {
      Table& table = sequences.at(path.sequence).tables[group];
      make_writable(table, group, first >> page_shift_, entries_for(end), copies);
      std::vector<SlotCopy>& list = copies.slots[group].emplace_back();
      for (uint32_t to = first; to < end; ++to) {
        const uint32_t from = path.position + path.tokens[to - path.position];
        list.push_back({{table.pages[from >> page_shift_], table.pages[to >> page_shift_]}, from, to});
      }
    }
  }
  let_go_of_stored_sources(copies);
  for (const auto& [id, position, tokens] : paths) {
    Sequence& sequence = sequences.at(id);
    for (uint32_t& change : sequence.rotary_changes) {
      if (change > position) change = position + (std::ranges::lower_bound(tokens, change - position) - tokens.begin());
    }
    for (uint32_t layer = 0; layer < cache_.layers; ++layer) set_length(sequence, layer, position + tokens.size());
    fit_tables(sequence);
  }
  return copies;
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
  for (uint32_t group = 0; length && group < groups_.size(); ++group) {
    if (auto freed = check_seen(*parent, source, groups_[group].layers.front(), *length, "the fork")) return freed;
  }
  size_t entries = 0;
  for (const Table& table : parent->tables) entries += length ? entries_for(*length) : table.size();
  return check_room({.sequences = std::ssize(targets), .entries = static_cast<int64_t>(targets.size() * entries)});
}

void SequenceKeeper::fork(SequenceTable& sequences, SequenceId source, std::span<const SequenceId> targets,
                          std::optional<uint32_t> length) {
  Sequence child = sequences.at(source);
  child.is_orphan = false;
  if (length) {
    for (uint32_t layer = 0; layer < cache_.layers; ++layer) set_length(child, layer, *length);
    for (Table& table : child.tables) table.pages.truncate(entries_for(*length));
  }
  for (const SequenceId target : targets) {
    child.lineage = {next_lineage_++};
    insert(sequences, target, child);
  }
}

void SequenceKeeper::transfer(SequenceTable& from, SequenceId id, SequenceTable& to, const Lineage& lineage) {
  Sequence& sequence = to.insert(from.extract(id)).position->second;
  ++handovers_;
  sequence.lineage = lineage;
  sequence.is_orphan = false;
  for (Table& table : sequence.tables) table.version = ++versions_;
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
