// The records of pages that something other than a running sequence holds: the prefix cache, or a sequence that is
// swapped out. Such a page never changes, and may be in the pool, in the host tier, or in both.
//
// A key has one published page. A later publisher's page with that key is its twin, for as long as a sequence holds it,
// and takes its place if it is evicted. So what a living sequence has published has no gaps.
#pragma once

#include <map>

#include "attnd/kernels/abi/page.h"
#include "attnd/runtime/cache/encoding.h"
#include "attnd/runtime/cache/zeros.h"
#include "attnd/runtime/step.h"

namespace attnd {

enum Tier : uint8_t { kPool, kHostTier, kNoTier };

using StoredId = uint32_t;
constexpr StoredId kNotStored = 0;
constexpr PageId kNoPage = UINT32_MAX;

// An encoding, and the number of pages with keys that have it.
using CountedEncoding = std::pair<const Encoding, uint64_t>;

struct StoredPage {
  // If it is published, or a twin.
  PageKey key;
  CountedEncoding* encoding = nullptr;
  uint32_t depth = 0;                    // its entry in a page table
  StoredId next_in_bucket = kNotStored;  // or, of a record that is not in use, the next such
  StoredId next_twin = kNotStored;       // in a ring of the pages with its key
  StoredId previous_twin = kNotStored;
  bool is_twin = false;

  uint8_t group = 0;
  Tier bound_for = kNoTier;  // while it is being copied
  Tier queue = kNoTier;      // that it waits in to be evicted
  StoredId older = kNotStored;
  StoredId newer = kNotStored;
  std::array<PageId, 2> in = {kNoPage, kNoPage};  // by tier
  uint32_t swapped_holders = 0;

  bool has_key() const { return encoding != nullptr; }
  bool is_published() const { return has_key() && !is_twin; }
};
static_assert(sizeof(StoredPage) == 80);

// No call's cost grows with the number of records.
class StoredPages {
 public:
  explicit StoredPages(size_t capacity);

  StoredPage& operator[](StoredId id) { return records_[id]; }
  const StoredPage& operator[](StoredId id) const { return records_[id]; }
  // Every id is below this.
  StoredId end() const { return end_; }

  StoredId add(uint8_t group);
  // It must have no key, and be in no queue.
  void remove(StoredId id);

  // The index of published pages.
  uint64_t published() const { return published_; }
  StoredId find(const PageKey& key, uint8_t group) const;
  // The same for each key, with their trips to memory overlapped.
  std::vector<StoredId> find(std::span<const PageKey> keys, uint8_t group) const;
  // The result must be given to `publish` or `forget_if_unused` before any other call.
  CountedEncoding* intern(const Encoding& encoding) { return &*encodings_.try_emplace(encoding).first; }
  void forget_if_unused(CountedEncoding* encoding);
  // `known` is what `find` gives for the key. If that is a page, this one becomes its twin.
  void publish(StoredId id, const PageKey& key, StoredId known, uint32_t depth, CountedEncoding* encoding);
  // If it is published, its oldest twin takes its place.
  void remove_key(StoredId id);

  // Each tier's pages in the order of eviction.
  StoredId oldest(Tier tier) const { return queues_[tier].oldest; }
  void enqueue(StoredId id, Tier tier);
  void dequeue(StoredId id);

 private:
  struct Queue {
    StoredId oldest = kNotStored;
    StoredId newest = kNotStored;
  };

  void add_to_index(StoredId id);
  void remove_from_index(StoredId id);
  size_t bucket_of(const PageKey& key, uint8_t group) const;
  bool ends_search(StoredId id, const PageKey& key, uint8_t group) const;

  Zeros<StoredPage> records_;
  StoredId end_ = kNotStored + 1;
  StoredId first_removed_ = kNotStored;
  size_t bucket_mask_;
  Zeros<StoredId> buckets_;
  uint64_t seed_;  // clients choose the keys, but cannot choose their buckets
  uint64_t published_ = 0;
  std::map<Encoding, uint64_t> encodings_;
  std::array<Queue, 2> queues_;
};

}  // namespace attnd
