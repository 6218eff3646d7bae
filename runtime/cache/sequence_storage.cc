// What the SequenceKeeper does for the prefix cache and the host tier.
#include <algorithm>
#include <unordered_set>

#include "attnd/runtime/cache/sequence_table.h"

namespace attnd {
namespace {

void for_each_page(const Sequence& sequence, auto visit) {
  for (uint32_t group = 0; group < sequence.tables.size(); ++group) {
    for (const PageId page : sequence.tables[group].held()) visit(group, page);
  }
}

// Replaces each held entry with what `replace` makes of it.
void replace_pages(Sequence& sequence, uint64_t& versions, auto replace) {
  for (Table& table : sequence.tables) {
    std::vector<PageId> pages(table.held().size());
    std::ranges::transform(table.held(), pages.begin(), replace);
    table.pages.write(table.first, pages);
    table.version = ++versions;
  }
}

// Fills in the rotary settings that only the other knows.
void complete(Encoding& encoding, const Encoding& other) {
  for (size_t layer = 0; layer < encoding.size(); ++layer) encoding[layer].rotary |= other[layer].rotary;
}

}  // namespace

Objection SequenceKeeper::check_own_pages(const SequenceTable& sequences, std::span<const SequenceId> ids,
                                          const char* field) {
  Objection objection;
  for (const SequenceId id : ids) {
    const Sequence* sequence = find(sequences, id);
    if (!sequence) objection = first_of(objection, no_sequence(field, id));
    if (sequence && sequence->in_scheduler_pages())
      return malformed("{} is {}, which is in the scheduler's pages", field, id);
  }
  return objection;
}

Hindrance SequenceKeeper::make_room(Tier tier, const PageCounts& pages) {
  return store_.make_room(tier, pages) ? Hindrance() : Hindrance::until(store_.queued_moves());
}

// The host tier

// The pages are held while room is made, or they might be evicted to make it.
Hindrance SequenceKeeper::make_room_for(std::span<const Sequence* const> stored, const Room& more, const Room& own) {
  const StoredPages& records = store_.stored();
  std::vector<StoredId> held;
  std::unordered_set<StoredId> on_host;
  Room room = more;
  for (int64_t& pages : room.pages) pages = std::max<int64_t>(pages, 0);
  for (const Sequence* sequence : stored) {
    for_each_page(*sequence, [&](uint32_t group, StoredId id) {
      const bool is_in_pool = records[id].in[kPool] != kNoPage;
      if (!is_in_pool && !on_host.insert(id).second) return;
      is_in_pool ? store_.share(records[id].in[kPool]) : store_.share_on_host(id);
      room.pages[group] += is_in_pool ? 0 : 1;
      held.push_back(id);
    });
  }
  Hindrance hindrance = check_room(room, own);
  if (!hindrance) hindrance = make_room(kPool, room.pages);
  for (; !held.empty(); held.pop_back())
    on_host.contains(held.back()) ? store_.let_go_on_host(held.back()) : store_.let_go(records[held.back()].in[kPool]);
  return hindrance;
}

// For a sequence whose tables have StoredIds. It gets a hold on each page in the pool.
void SequenceKeeper::move_to_pool(Sequence& sequence) {
  replace_pages(sequence, versions_, [&](StoredId id) {
    const PageId page = store_.hold_in_pool(id);
    if (store_.stored()[id].bound_for == kPool) sequence.ready_after = store_.queued_moves();
    if (sequence.is_swapped) store_.let_go_on_host(id);
    return page;
  });
  sequence.is_swapped = false;
  ++handovers_;
}

Hindrance SequenceKeeper::bring_back(SequenceTable& sequences, std::span<const SequenceId> ids, const Room& more,
                                     const Room& own) {
  std::vector<const Sequence*> swapped;
  for (const SequenceId id : ids) {
    if (const Sequence* sequence = find(sequences, id); sequence && sequence->is_swapped) swapped.push_back(sequence);
  }
  if (!swapped.empty()) {
    if (auto hindrance = make_room_for(swapped, more, own)) return hindrance;
  }
  uint64_t ready_after = 0;
  for (const SequenceId id : ids) {
    const auto found = sequences.find(id);
    if (found == sequences.end()) continue;
    if (found->second.is_swapped) move_to_pool(found->second);
    ready_after = std::max(ready_after, found->second.ready_after);
  }
  return ready_after > store_.finished_moves() ? Hindrance::until(ready_after) : Hindrance();
}

Hindrance SequenceKeeper::prepare_swap_out(const SequenceTable& sequences, std::span<const SequenceId> ids) {
  std::unordered_set<PageId> leaving;
  PageCounts pages;
  bool is_moving = false;
  for (const SequenceId id : ids) {
    if (sequences.at(id).is_swapped) continue;
    for_each_page(sequences.at(id), [&](uint32_t group, PageId page) {
      const StoredId stored = store_.stored_as(page);
      is_moving |= stored != kNotStored && store_.stored()[stored].bound_for != kNoTier;
      if (stored != kNotStored && store_.stored()[stored].in[kHostTier] != kNoPage) return;
      pages[group] += store_.holders(page) == 1 || leaving.insert(page).second;
    });
  }
  if (is_moving) return Hindrance::until(store_.queued_moves());
  if (store_.tier(kHostTier).has_free(pages)) return make_room(kHostTier, pages);
  const uint64_t used = groups_.bytes_of(store_.tier(kHostTier).in_use());
  return refuse(Reason::kNoPages,
                "the sequences need {} bytes of the host tier, but it has {}, of which others hold {}",
                groups_.bytes_of(pages), cache_.host_bytes, used);
}

void SequenceKeeper::swap_out(SequenceTable& sequences, std::span<const SequenceId> ids) {
  for (const SequenceId id : ids) {
    Sequence& sequence = sequences.at(id);
    if (std::exchange(sequence.is_swapped, true)) continue;
    replace_pages(sequence, versions_, [&](PageId page) {
      const StoredId stored = store_.hold_on_host(page);
      store_.let_go(page);
      return stored;
    });
    ++handovers_;
  }
}

// The prefix cache

// It stops at a page that is published under another key, and at a key that others have used for something else.
uint32_t SequenceKeeper::publish(Sequence& sequence, std::span<const PageKey> keys) {
  const StoredPages& records = store_.stored();
  const uint32_t tokens = std::min(std::ranges::min(sequence.lengths), sequence.publishable());
  keys = keys.first(std::min<size_t>(keys.size(), tokens >> page_shift_));
  const CountedEncoding* alike = nullptr;
  const auto can_follow = [&](const StoredPage& page, uint32_t depth) {
    if (page.depth != depth || (page.encoding != alike && differ(page.encoding->first, sequence.encoding)))
      return false;
    alike = page.encoding;
    return true;
  };

  std::vector<StoredId> of_others;
  uint32_t depth = 0;
  store_.publish(sequence.encoding, [&](auto publish_page) {
    for (; depth < keys.size(); ++depth) {
      for (uint8_t group = 0; group < groups_.size(); ++group) {
        const Table& table = sequence.tables[group];
        if (depth < table.first) continue;
        const StoredId own = store_.stored_as(table.pages[depth]);
        const StoredId known = records.find(keys[depth], group);
        if (known != kNotStored ? !can_follow(records[known], depth) : records[own].has_key()) return;
        if (!records[own].has_key()) publish_page(store_.store(table.pages[depth]), keys[depth], known, depth);
        if (known != kNotStored && known != own) of_others.push_back(known);
      }
    }
  });
  std::for_each(of_others.rbegin(), of_others.rend(), [&](StoredId id) { store_.touch(id); });
  return depth << page_shift_;
}

// A group with a window needs only the pages that the next token sees.
Sequence SequenceKeeper::find_prefix(std::span<const PageKey> keys) const {
  const StoredPages& records = store_.stored();
  keys = keys.first(std::min<size_t>(keys.size(), limits_.context >> page_shift_));
  std::vector<std::vector<StoredId>> found;
  for (uint8_t group = 0; group < groups_.size(); ++group) found.push_back(records.find(keys, group));
  const auto first_needed = [&](uint32_t group, uint32_t entries) {
    return groups_[group].window.first_seen(entries << page_shift_) >> page_shift_;
  };

  Sequence prefix = blank_sequence();
  const CountedEncoding* alike = nullptr;
  const auto can_follow = [&](const StoredPage& page, uint32_t depth) {
    if (!page.is_published() || page.depth != depth) return false;
    if (page.encoding == alike) return true;
    if (alike == nullptr) prefix.encoding = page.encoding->first;
    if (differ(page.encoding->first, prefix.encoding)) return false;
    complete(prefix.encoding, (alike = page.encoding)->first);
    return true;
  };
  std::array<uint32_t, kMostGroups> run_starts = {};
  uint32_t entries = 0;
  for (uint32_t depth = 0; depth < keys.size(); ++depth) {
    bool has_any = false;
    bool has_all = true;
    for (uint32_t group = 0; group < groups_.size(); ++group) {
      const bool has_page = can_follow(records[found[group][depth]], depth);
      if (!has_page) run_starts[group] = depth + 1;
      has_any |= has_page;
      has_all &= run_starts[group] <= first_needed(group, depth + 1);
    }
    if (has_any && has_all) entries = depth + 1;
  }

  for (uint32_t group = 0; group < groups_.size(); ++group) {
    prefix.tables[group].pages.write(0, std::span(found[group]).first(entries));
    prefix.tables[group].first = first_needed(group, entries);
    for (const uint32_t layer : groups_[group].layers) {
      prefix.lengths[layer] = entries << page_shift_;
      prefix.seen_from[layer] = groups_[group].window.first_seen(prefix.lengths[layer]);
    }
  }
  return prefix;
}

Hindrance SequenceKeeper::prepare_adoption(const Sequence& prefix) {
  const Room room{.sequences = 1, .entries = static_cast<int64_t>(prefix.tables[0].size() * groups_.size())};
  bool takes_only_idle_pages = groups_.bytes_of(reserved_.pages) == 0;
  for_each_page(prefix, [&](uint32_t /*group*/, StoredId id) {
    takes_only_idle_pages &= store_.stored()[id].in[kPool] != kNoPage;
  });
  return takes_only_idle_pages ? check_room(room) : make_room_for(std::array{&prefix}, room, {});
}

void SequenceKeeper::adopt(SequenceTable& sequences, SequenceId id, Sequence prefix) {
  prefix.is_adopted = true;
  prefix.lineage.id = next_lineage_++;
  move_to_pool(prefix);
  enter(sequences, id, std::move(prefix));
}

}  // namespace attnd
