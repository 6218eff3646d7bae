// Who holds each of the engine's pages, and which tier it is in.
//
// A running sequence holds a page of the pool. One that is swapped out holds a stored page, which then has a copy in
// the host tier. A published page that neither holds is idle, and is evicted when its tier needs room: from the pool to
// the host tier, and from there for good. Copies are only queued here, and are made in order, outside the lock.
//
// A page may be taken again as soon as its last holder lets go. Commands in flight may still use it, which is safe
// because a command that writes to a layer starts only after the earlier ones on that layer are complete.
#pragma once

#include <deque>

#include "attnd/runtime/cache/page_allocator.h"
#include "attnd/runtime/cache/stored_pages.h"

namespace attnd {

struct PageMove {
  StoredId id;
  uint8_t group;
  Tier to;
  std::array<PageId, 2> in;  // by tier
};

class PageStore {
 public:
  // The groups must outlive it.
  PageStore(const CacheConfig& cache, const LayerGroups& groups);

  const PageAllocator& tier(Tier tier) const { return tiers_[tier]; }
  const StoredPages& stored() const { return stored_; }
  StorageStatistics statistics() const;

  // Evicts until those pages, which must be free, are unused. False if that waits for the copies that are queued.
  bool make_room(Tier tier, const PageCounts& pages);

  // For running sequences.
  PageId take(uint8_t group);
  void share(PageId page);
  void let_go(PageId page);
  uint32_t holders(PageId page) const { return pages_[tiers_[kPool].index_of(page)].holders; }
  StoredId stored_as(PageId page) const { return pages_[tiers_[kPool].index_of(page)].stored; }
  bool is_writable(PageId page) const { return holders(page) == 1 && stored_as(page) == kNotStored; }

  // For those that are swapped out. The first holds a running sequence's page in that way too, for which it may take a
  // page of the host tier.
  StoredId hold_on_host(PageId page);
  void share_on_host(StoredId id);
  void let_go_on_host(StoredId id);
  // Holds a stored page as a running sequence does, for which it may take a page of the pool.
  PageId hold_in_pool(StoredId id);
  // For a page whose bytes the caller writes. It is held on the host, and `in_pool` is its copy there or kNoPage.
  StoredId take_on_host(uint8_t group, PageId in_pool);

  // The prefix cache. A running sequence must hold the page that is to be stored, and it must then be published.
  StoredId store(PageId page);
  // Calls `publish_all` with a function that is StoredPages::publish with this encoding, for pages that have no key.
  void publish(const Encoding& encoding, auto publish_all) {
    CountedEncoding* counted = stored_.intern(encoding);
    publish_all([&](StoredId id, const PageKey& key, StoredId known, uint32_t depth) {
      stored_.publish(id, key, known, depth, counted);
    });
    stored_.forget_if_unused(counted);
  }
  // These two take any id. The first does nothing unless it is idle, and the second unless it has a key.
  void touch(StoredId id);
  void unpublish(StoredId id);
  void count_adoption(uint64_t sought_tokens, uint64_t adopted_tokens);

  // Copies are numbered from 1.
  uint64_t queued_moves() const { return finished_moves_ + moves_.size(); }
  uint64_t finished_moves() const { return finished_moves_; }
  const std::deque<PageMove>& moves() const { return moves_; }
  void finish_moves(size_t count);

  // Whether, since this was last asked, pages have been written from outside the ring or have changed their group.
  bool needs_fence() {
    was_written_ |= tiers_[kPool].has_regrouped();
    return std::exchange(was_written_, false);
  }
  void note_write() { was_written_ = true; }

 private:
  struct Page {
    uint32_t holders;
    StoredId stored;
  };

  Page& page_at(PageId page) { return pages_[tiers_[kPool].index_of(page)]; }
  bool spill(StoredId id);
  void drop(StoredId id);
  void move(StoredId id, Tier to);
  void leave(StoredId id, Tier tier);
  void settle(StoredId id);

  const LayerGroups& groups_;
  std::array<PageAllocator, 2> tiers_;
  uint64_t headroom_bytes_;  // that evictions to the host keep unused, so that few steps wait for one
  Zeros<Page> pages_;        // of the pool
  StoredPages stored_;
  std::deque<PageMove> moves_;
  uint64_t finished_moves_ = 0;
  uint64_t leaving_bytes_ = 0;  // of the moves to the host
  bool was_written_ = false;
  StorageStatistics counts_;
};

}  // namespace attnd
