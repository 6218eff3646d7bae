#include "attnd/runtime/cache/page_store.h"

#include <algorithm>

namespace attnd {

constexpr uint64_t kHeadroomPart = 32;  // of the pool
constexpr uint64_t kMostHeadroomBytes = 512 << 20;

PageStore::PageStore(const CacheConfig& cache, const LayerGroups& groups)
    : groups_(groups),
      tiers_{PageAllocator(groups, cache.bytes, cache.scheduler_pages), PageAllocator(groups, cache.host_bytes)},
      headroom_bytes_(std::min(
          {tiers_[kPool].unused_bytes() / kHeadroomPart, cache.host_bytes / kHeadroomPart, kMostHeadroomBytes})),
      pages_(tiers_[kPool].indices()),
      stored_(tiers_[kPool].indices() + tiers_[kHostTier].indices()) {}

StorageStatistics PageStore::statistics() const {
  const auto idle_bytes = [&](Tier tier) { return groups_.bytes_of(tiers_[tier].taken() - tiers_[tier].in_use()); };
  StorageStatistics statistics = counts_;
  statistics.published_pages = stored_.published();
  statistics.used_bytes = groups_.bytes_of(tiers_[kPool].in_use());
  statistics.cached_bytes = idle_bytes(kPool);
  statistics.host_used_bytes = groups_.bytes_of(tiers_[kHostTier].in_use());
  statistics.host_cached_bytes = idle_bytes(kHostTier);
  return statistics;
}

bool PageStore::make_room(Tier tier, const PageCounts& pages) {
  const PageAllocator& allocator = tiers_[tier];
  const uint64_t wanted = groups_.bytes_of(pages);
  const auto is_short = [&] {
    if (tier == kHostTier || tiers_[kHostTier].indices() == 0) return !allocator.has_unused(pages);
    // Spare pages of partly used slabs count for the step, but not for the headroom.
    if (allocator.has_unused(pages))
      return allocator.unused_bytes() + leaving_bytes_ < std::min(wanted, allocator.unused_bytes()) + headroom_bytes_;
    return leaving_bytes_ == 0 || allocator.unused_bytes() + leaving_bytes_ < wanted + headroom_bytes_;
  };
  StoredId first_passed = kNotStored;  // over, as evicting it would gain nothing
  bool has_passed_all = false;
  while (wanted > 0 && stored_.oldest(tier) != kNotStored && is_short()) {
    const StoredId id = stored_.oldest(tier);
    has_passed_all |= id == first_passed;
    if (tier == kPool && tiers_[kHostTier].has_free(PageCounts::one_of(stored_[id].group))) {
      if (!spill(id)) break;
    } else if (allocator.has_unused(pages)) {
      break;  // headroom is not worth a prefix
    } else if (has_passed_all || allocator.is_in_the_way(stored_[id].in[tier], pages)) {
      drop(id);
    } else {
      if (first_passed == kNotStored) first_passed = id;
      touch(id);
    }
  }
  return allocator.has_unused(pages);
}

bool PageStore::spill(StoredId id) {
  if (!make_room(kHostTier, PageCounts::one_of(stored_[id].group))) return false;
  move(id, kHostTier);
  ++counts_.spilled_pages;
  return true;
}

void PageStore::drop(StoredId id) {
  unpublish(id);
  ++counts_.dropped_pages;
}

PageId PageStore::take(uint8_t group) {
  const PageId page = tiers_[kPool].take(group);
  share(page);
  return page;
}

void PageStore::share(PageId page) {
  auto& [holders, id] = page_at(page);
  if (holders++ > 0) return;
  tiers_[kPool].start_using(page);
  if (id != kNotStored) stored_.dequeue(id);
}

void PageStore::let_go(PageId page) {
  auto& [holders, id] = page_at(page);
  if (--holders > 0) return;
  tiers_[kPool].stop_using(page);
  id == kNotStored ? tiers_[kPool].give_back(page) : settle(id);
}

StoredId PageStore::store(PageId page) {
  StoredId& id = page_at(page).stored;
  if (id == kNotStored) stored_[id = stored_.add(tiers_[kPool].group_of(page))].in[kPool] = page;
  return id;
}

StoredId PageStore::hold_on_host(PageId page) {
  const StoredId id = store(page);
  if (stored_[id].in[kHostTier] == kNoPage) move(id, kHostTier);
  share_on_host(id);
  return id;
}

StoredId PageStore::take_on_host(uint8_t group, PageId in_pool) {
  const StoredId id = in_pool != kNoPage ? store(in_pool) : stored_.add(group);
  stored_[id].in[kHostTier] = tiers_[kHostTier].take(group);
  share_on_host(id);
  return id;
}

void PageStore::share_on_host(StoredId id) {
  if (stored_[id].swapped_holders++ > 0) return;
  tiers_[kHostTier].start_using(stored_[id].in[kHostTier]);
  stored_.dequeue(id);
}

void PageStore::let_go_on_host(StoredId id) {
  if (--stored_[id].swapped_holders > 0) return;
  tiers_[kHostTier].stop_using(stored_[id].in[kHostTier]);
  settle(id);
}

PageId PageStore::hold_in_pool(StoredId id) {
  if (stored_[id].in[kPool] == kNoPage) move(id, kPool);
  share(stored_[id].in[kPool]);
  return stored_[id].in[kPool];
}

void PageStore::touch(StoredId id) {
  if (stored_[id].queue == kNoTier) return;
  stored_.dequeue(id);
  settle(id);
}

void PageStore::unpublish(StoredId id) {
  if (!stored_[id].has_key()) return;
  stored_.dequeue(id);
  stored_.remove_key(id);
  settle(id);
}

void PageStore::count_adoption(uint64_t sought_tokens, uint64_t adopted_tokens) {
  counts_.sought_tokens += sought_tokens;
  counts_.adopted_tokens += adopted_tokens;
}

void PageStore::move(StoredId id, Tier to) {
  StoredPage& page = stored_[id];
  stored_.dequeue(id);
  page.bound_for = to;
  page.in[to] = tiers_[to].take(page.group);
  if (to == kPool) page_at(page.in[kPool]).stored = id;
  if (to == kHostTier) leaving_bytes_ += groups_[page.group].page_bytes;
  moves_.push_back({id, page.group, to, page.in});
}

void PageStore::finish_moves(size_t count) {
  for (; count > 0; --count, ++finished_moves_, moves_.pop_front()) {
    const PageMove& move = moves_.front();
    const uint64_t bytes = groups_[move.group].page_bytes;
    (move.to == kPool ? counts_.bytes_from_host : counts_.bytes_to_host) += bytes;
    if (move.to == kHostTier) leaving_bytes_ -= bytes;
    was_written_ |= move.to == kPool;
    stored_[move.id].bound_for = kNoTier;
    settle(move.id);
  }
}

void PageStore::leave(StoredId id, Tier tier) {
  const PageId page = std::exchange(stored_[id].in[tier], kNoPage);
  if (page == kNoPage) return;
  if (tier == kPool) page_at(page).stored = kNotStored;
  if (tier == kHostTier || holders(page) == 0) tiers_[tier].give_back(page);
}

// Gives up the copies that nobody needs, and queues the page if it is idle. It must be in no queue.
void PageStore::settle(StoredId id) {
  const StoredPage& page = stored_[id];
  if (page.bound_for != kNoTier) return;
  const bool is_running = page.in[kPool] != kNoPage && holders(page.in[kPool]) > 0;
  if (page.is_twin && !is_running && page.swapped_holders == 0) {
    // The later pages of its sequence have just become idle, and the published one should outlast those.
    const StoredId published = stored_.find(page.key, page.group);
    stored_.remove_key(id);
    touch(published);
  }
  if (page.swapped_holders == 0 && !page.has_key()) {
    leave(id, kPool);
    leave(id, kHostTier);
    stored_.remove(id);
  } else if (is_running) {
    if (page.swapped_holders == 0) leave(id, kHostTier);
  } else if (page.in[kHostTier] == kNoPage) {
    stored_.enqueue(id, kPool);
  } else {
    leave(id, kPool);
    if (page.swapped_holders == 0) stored_.enqueue(id, kHostTier);
  }
}

}  // namespace attnd
