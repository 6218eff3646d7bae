#include "attnd/runtime/cache/layer_groups.h"

#include <algorithm>
#include <numeric>

#include "attnd/common/rounding.h"

namespace attnd {

// No group leaves more of a slab unused than one part in this many.
constexpr uint64_t kLeastSlabUse = 32;

LayerGroups::LayerGroups(const CacheConfig& cache) {
  for (uint32_t layer = 0; layer < cache.layers; ++layer) {
    const LayerConfig shape = cache.layer(layer);
    const size_t group = std::ranges::find(groups_, shape, &LayerGroup::shape) - groups_.begin();
    if (group == kMostGroups) {
      throw EngineError(
          fmt::format("layer {} is of a new kind, but a cache may have only {} kinds", layer, kMostGroups));
    }
    if (group == groups_.size()) {
      groups_.push_back({shape, window_of(shape.window, shape.chunk)});
      layouts_.push_back(layout_of(shape, cache.page_size, cache.dtype, cache.packed));
    }
    places_.push_back({static_cast<uint8_t>(group), static_cast<uint16_t>(groups_[group].layers.size())});
    groups_[group].layers.push_back(layer);
    groups_[group].page_bytes += layouts_[group].page_bytes();
    has_windows_ |= groups_[group].window.hides_any();
    unit_bytes_ = std::gcd(unit_bytes_, layouts_[group].page_bytes());
  }

  const uint64_t largest = std::ranges::max(groups_, {}, &LayerGroup::page_bytes).page_bytes;
  const auto wastes_much = [&](const LayerGroup& group) {
    return slab_bytes_ % group.page_bytes > slab_bytes_ / kLeastSlabUse;
  };
  for (slab_bytes_ = largest; std::ranges::any_of(groups_, wastes_much);) slab_bytes_ += largest;
  for (LayerGroup& group : groups_) group.slab_pages = std::min<uint64_t>(slab_bytes_ / group.page_bytes, UINT32_MAX);
  if (size() == 1) unit_bytes_ = slab_bytes_;
}

uint64_t LayerGroups::bytes_of(const PageCounts& pages) const {
  uint64_t bytes = 0;
  for (uint32_t group = 0; group < size(); ++group)
    bytes += std::max<int64_t>(pages[group], 0) * groups_[group].page_bytes;
  return bytes;
}

uint64_t LayerGroups::slabs_for(uint64_t pages) const {
  uint64_t slabs = 0;
  for (const LayerGroup& group : groups_) slabs += divide_up(pages, group.slab_pages);
  return slabs;
}

abi::PoolLayout LayerGroups::layout(uint32_t group, uint64_t pool_bytes) const {
  abi::PoolLayout layout = layouts_[group];
  layout.layers = groups_[group].layers.size();
  layout.pages = pool_bytes / unit_bytes_;
  return size() == 1 ? layout.alone() : layout.among_others(unit_bytes_);
}

bool LayerGroups::have_like_pages() const {
  const auto page_of = [](const LayerGroup& group) {
    return std::tuple(group.shape.kv_heads, group.shape.head_dim, group.shape.v_dim, group.shape.latent);
  };
  return std::ranges::all_of(groups_, [&](const LayerGroup& group) { return page_of(group) == page_of(groups_[0]); });
}

}  // namespace attnd
