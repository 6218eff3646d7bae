// The scales that wrote each of the scheduler's FP8 pages. Any sequence may name any of them, so sequences cannot say.
#pragma once

#include <optional>
#include <vector>

#include "attnd/runtime/step.h"

namespace attnd {

inline bool differ(const CacheScales& a, const CacheScales& b) { return a.k != b.k || a.v != b.v; }

class PageScales {
 public:
  PageScales(uint32_t layers, uint32_t pages) : layers_(layers), pages_(pages) {}

  // False if no page of the layer can differ from these scales, which saves asking about each.
  bool may_differ(uint32_t layer, const CacheScales& scales) const;
  // None for a page that still has its zeros, which any scales read alike.
  std::optional<CacheScales> of(uint32_t layer, PageId page) const;
  void set(uint32_t layer, PageId page, const CacheScales& scales);

 private:
  struct Pair {
    float k = 0;
    float v = 0;
  };

  struct Layer {
    std::vector<Pair> pages;  // empty until one is written
    CacheScales first;
    bool is_mixed = false;
  };

  std::vector<Layer> layers_;
  uint32_t pages_;
};

}  // namespace attnd
