// A page as a file has it: [layer][token][K/V head][key, value], with no padding, swizzle or packing.
#pragma once

#include "attnd/runtime/engine_state.h"
#include "attnd/runtime/save/records.h"

namespace attnd::save {

uint64_t plain_bytes(const abi::PoolLayout& layout);
// `tokens` is by layer, or empty for a full page. Slots past them may hold another sequence's, and become zeros.
void to_plain(const abi::PoolLayout& layout, PagePlace from, std::span<const uint32_t> tokens, std::byte* to);
void from_plain(const abi::PoolLayout& layout, const std::byte* from, PagePlace to);

// The holds that a save or a restore has on one page. It may have either, both or neither.
struct Hold {
  uint8_t group = 0;
  PageId in_pool = kNoPage;
  StoredId on_host = kNotStored;

  StoredId stored_as(const PageStore& store) const {
    return on_host != kNotStored ? on_host : store.stored_as(in_pool);
  }
  bool is_held() const { return in_pool != kNoPage || on_host != kNotStored; }
  void let_go(PageStore& store) {
    if (in_pool != kNoPage) store.let_go(std::exchange(in_pool, kNoPage));
    if (on_host != kNotStored) store.let_go_on_host(std::exchange(on_host, kNotStored));
  }
};

// Mapped memory through which pages of the pool pass, a batch at a time.
class Staging {
 public:
  explicit Staging(EngineState& engine);

  // It has room for the pages of a batch's records.
  PagePlace take(uint8_t group);
  void clear() { used_ = 0; }

 private:
  const PageCopier& copier_;
  Buffer memory_;
  size_t used_ = 0;
};

// Whether a batch with that much staged has room for no more. Padding can make a page larger than its record.
inline bool is_full(const Batch& batch, uint64_t staged_bytes) {
  return batch.is_full() || staged_bytes >= Batch::kBytes;
}

// On as many threads as are worth it.
void for_each_record(size_t count, const std::function<void(size_t)>& work);

// What both directions say of a cache's shape, and of an encoding.
Fields shape_fields(const CacheConfig& cache);
void add_encoding(Fields& fields, const Encoding& encoding);
Encoding take_encoding(FieldReader& fields, uint32_t layers);

}  // namespace attnd::save
