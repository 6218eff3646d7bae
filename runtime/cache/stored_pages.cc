#include "attnd/runtime/cache/stored_pages.h"

#include <xxhash.h>

#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "attnd/common/random.h"

namespace attnd {

StoredPages::StoredPages(size_t capacity)
    : records_(capacity + 1),
      bucket_mask_(std::bit_ceil(capacity) - 1),
      buckets_(bucket_mask_ + 1),
      seed_(random_word()) {}

StoredId StoredPages::add(uint8_t group) {
  const StoredId id =
      first_removed_ == kNotStored ? end_++ : std::exchange(first_removed_, records_[first_removed_].next_in_bucket);
  records_[id] = {.group = group};
  return id;
}

void StoredPages::remove(StoredId id) { records_[id] = {.next_in_bucket = std::exchange(first_removed_, id)}; }

size_t StoredPages::bucket_of(const PageKey& key, uint8_t group) const {
  return XXH3_64bits_withSeed(key.data(), key.size(), seed_ + group) & bucket_mask_;
}

bool StoredPages::ends_search(StoredId id, const PageKey& key, uint8_t group) const {
  return id == kNotStored || (std::memcmp(&records_[id].key, &key, sizeof key) == 0 && records_[id].group == group);
}

StoredId StoredPages::find(const PageKey& key, uint8_t group) const {
  StoredId id = buckets_[bucket_of(key, group)];
  while (!ends_search(id, key, group)) id = records_[id].next_in_bucket;
  return id;
}

// Each round takes one link of every search that is not over, so its loads are independent of each other.
std::vector<StoredId> StoredPages::find(std::span<const PageKey> keys, uint8_t group) const {
  std::vector<StoredId> ids(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) __builtin_prefetch(&buckets_[ids[i] = bucket_of(keys[i], group)]);
  for (StoredId& id : ids) id = buckets_[id];
  std::vector<uint32_t> searches(keys.size());
  std::iota(searches.begin(), searches.end(), 0);
  while (!searches.empty()) {
    for (const uint32_t i : searches) {
      __builtin_prefetch(&records_[ids[i]].key);
      __builtin_prefetch(&records_[ids[i]].group);  // which may be in the next cache line
    }
    std::erase_if(searches, [&](uint32_t i) { return ends_search(ids[i], keys[i], group); });
    for (const uint32_t i : searches) ids[i] = records_[ids[i]].next_in_bucket;
  }
  return ids;
}

void StoredPages::forget_if_unused(CountedEncoding* encoding) {
  if (encoding->second == 0) encodings_.erase(encodings_.find(encoding->first));
}

void StoredPages::publish(StoredId id, const PageKey& key, StoredId known, uint32_t depth, CountedEncoding* encoding) {
  StoredPage& page = records_[id];
  page.key = key;
  page.depth = depth;
  page.encoding = encoding;
  ++encoding->second;
  if (known == kNotStored) {
    page.next_twin = page.previous_twin = id;
    return add_to_index(id);
  }
  page.is_twin = true;
  page.next_twin = known;
  page.previous_twin = std::exchange(records_[known].previous_twin, id);
  records_[page.previous_twin].next_twin = id;
}

void StoredPages::remove_key(StoredId id) {
  StoredPage& page = records_[id];
  records_[page.previous_twin].next_twin = page.next_twin;
  records_[page.next_twin].previous_twin = page.previous_twin;
  if (!std::exchange(page.is_twin, false)) {
    remove_from_index(id);
    if (page.next_twin != id) add_to_index(page.next_twin);
  }
  --page.encoding->second;
  forget_if_unused(std::exchange(page.encoding, nullptr));
}

void StoredPages::add_to_index(StoredId id) {
  StoredPage& page = records_[id];
  page.is_twin = false;
  page.next_in_bucket = std::exchange(buckets_[bucket_of(page.key, page.group)], id);
  ++published_;
}

void StoredPages::remove_from_index(StoredId id) {
  const StoredPage& page = records_[id];
  StoredId* link = &buckets_[bucket_of(page.key, page.group)];
  while (*link != id) link = &records_[*link].next_in_bucket;
  *link = page.next_in_bucket;
  --published_;
}

void StoredPages::enqueue(StoredId id, Tier tier) {
  StoredPage& page = records_[id];
  Queue& queue = queues_[tier];
  page.queue = tier;
  page.older = std::exchange(queue.newest, id);
  page.newer = kNotStored;
  (page.older == kNotStored ? queue.oldest : records_[page.older].newer) = id;
}

void StoredPages::dequeue(StoredId id) {
  StoredPage& page = records_[id];
  if (page.queue == kNoTier) return;
  Queue& queue = queues_[std::exchange(page.queue, kNoTier)];
  (page.older == kNotStored ? queue.oldest : records_[page.older].newer) = page.newer;
  (page.newer == kNotStored ? queue.newest : records_[page.newer].older) = page.older;
}

}  // namespace attnd
