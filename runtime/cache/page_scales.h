// The scales that wrote each of the scheduler's FP8 pages. Any sequence may name any of them, so sequences cannot say.
#pragma once

#include <unordered_map>
#include <vector>

#include "attnd/runtime/step.h"

namespace attnd {

inline bool differ(const CacheScales& a, const CacheScales& b) { return a.k != b.k || a.v != b.v; }

class PageScales {
 public:
  struct Page {
    float k = 0;  // 0 while it has its first zeros, which any scales read alike
    float v = 0;
    uint32_t slots = 0;  // from these on, it may still hold what earlier scales wrote

    // Whether those scales give the right values for its first `end` slots.
    bool is_read_by(const CacheScales& scales, uint32_t end) const {
      return k == 0 || (!differ({k, v}, scales) && end <= slots);
    }
    // Writing its first slot gives it new scales.
    void write(const CacheScales& scales, uint32_t begin, uint32_t end);
  };
  // Pages of one layer, as a step would leave them.
  using Writes = std::unordered_map<PageId, Page>;

  PageScales(uint32_t layers, uint32_t pages) : layers_(layers), pages_(pages) {}

  // False if those scales read every page of the layer, which saves asking about each.
  bool may_differ(uint32_t layer, const CacheScales& scales) const;
  Page at(uint32_t layer, PageId page, const Writes& writes) const;
  void apply(uint32_t layer, const CacheScales& scales, const Writes& writes);
  void restore(uint32_t layer, PageId id, const Page& page);

 private:
  struct Layer {
    std::vector<Page> pages;  // empty until one is written
    CacheScales first;
    bool is_mixed = false;
  };

  std::vector<Layer> layers_;
  uint32_t pages_;
};

}  // namespace attnd
