// How a cache's layers form groups, and how those share its memory.
//
// Layers that are alike form a group, in which a page spans them all. The memory is divided into slabs, and a slab has
// the pages of one group at a time. With one group, a slab is a page.
#pragma once

#include <array>
#include <vector>

#include "attnd/runtime/layer.h"

namespace attnd {

constexpr uint32_t kMostGroups = 8;

// A number of pages for each group.
struct PageCounts : std::array<int64_t, kMostGroups> {
  constexpr PageCounts() : array{} {}

  static PageCounts one_of(uint32_t group) {
    PageCounts counts;
    counts[group] = 1;
    return counts;
  }

  PageCounts operator+(PageCounts more) const {
    for (uint32_t group = 0; group < kMostGroups; ++group) more[group] += (*this)[group];
    return more;
  }
  PageCounts operator-(PageCounts less) const {
    for (uint32_t group = 0; group < kMostGroups; ++group) less[group] = (*this)[group] - less[group];
    return less;
  }
};

struct LayerGroup {
  LayerConfig shape;
  abi::Window window;
  std::vector<uint32_t> layers;
  uint64_t page_bytes;  // in all of them
  uint32_t slab_pages;
};

struct LayerPlace {
  uint8_t group;
  uint16_t index;  // among its layers
};

class LayerGroups {
 public:
  // Throws EngineError if there are too many.
  explicit LayerGroups(const CacheConfig& cache);

  uint8_t size() const { return groups_.size(); }
  const LayerGroup& operator[](uint32_t group) const { return groups_[group]; }
  const std::vector<LayerPlace>& places() const { return places_; }  // by layer
  uint8_t group_of(uint32_t layer) const { return places_[layer].group; }
  bool has_windows() const { return has_windows_; }

  uint64_t slab_bytes() const { return slab_bytes_; }
  // What a page id counts.
  uint64_t unit_bytes() const { return unit_bytes_; }
  uint64_t bytes_of(const PageCounts& pages) const;
  // That many pages of every group take this many slabs.
  uint64_t slabs_for(uint64_t pages) const;

  // In a pool of that many bytes.
  abi::PoolLayout layout(uint32_t group, uint64_t pool_bytes) const;
  // Whether one running kernel can serve them all.
  bool have_like_pages() const;

 private:
  std::vector<LayerGroup> groups_;
  std::vector<abi::PoolLayout> layouts_;
  std::vector<LayerPlace> places_;
  bool has_windows_ = false;
  uint64_t slab_bytes_ = 0;
  uint64_t unit_bytes_ = 0;
};

// The highest count up to `most` that passes a test, which 0 does, and which none does after one has failed.
uint64_t highest_passing(uint64_t most, auto test) {
  uint64_t least = 0;
  while (least < most) {
    const uint64_t middle = most - (most - least) / 2;
    test(middle) ? least = middle : most = middle - 1;
  }
  return least;
}

}  // namespace attnd
