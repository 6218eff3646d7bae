// Copies whole pages between the pool and host memory, beside the ring, so that steps go on meanwhile.
#pragma once

#include <vector>

#include "attnd/kernels/backend.h"
#include "attnd/runtime/cache/page_store.h"

namespace attnd {

// Where one page's bytes are.
struct PagePlace {
  std::byte* first_layer;
  uint64_t layer_stride;
};

class PageCopier {
 public:
  // The backend must outlive it.
  PageCopier(Backend& backend, const CacheConfig& cache, const LayerGroups& groups);

  const abi::PoolLayout& layout(uint32_t group) const { return layouts_[kPool][group]; }
  PagePlace place_of(Tier tier, uint8_t group, PageId page) const;

  struct Copy {
    uint8_t group;
    PagePlace to;
    PagePlace from;
  };
  // They are done when it returns. No command may be writing their sources, or using their targets.
  void copy(std::span<const Copy> copies) const;
  // For a caller that makes the copies itself, at its own pace.
  std::vector<ByteCopy> bytes_of(std::span<const PageMove> moves) const;

 private:
  std::vector<ByteCopy> bytes_of(std::span<const Copy> copies) const;

  Backend& backend_;
  std::array<std::vector<abi::PoolLayout>, 2> layouts_;  // by tier, and then by group
};

}  // namespace attnd
