#include "attnd/runtime/page_scales.h"

namespace attnd {

bool PageScales::may_differ(uint32_t layer, const CacheScales& scales) const {
  const auto& [pages, first, is_mixed] = layers_[layer];
  return !pages.empty() && (is_mixed || differ(first, scales));
}

std::optional<CacheScales> PageScales::of(uint32_t layer, PageId page) const {
  const std::vector<Pair>& pages = layers_[layer].pages;
  if (pages.empty() || pages[page].k == 0) return std::nullopt;
  return CacheScales{pages[page].k, pages[page].v};
}

void PageScales::set(uint32_t layer, PageId page, const CacheScales& scales) {
  auto& [pages, first, is_mixed] = layers_[layer];
  if (pages.empty()) {
    pages.resize(pages_);
    first = scales;
  }
  is_mixed |= differ(first, scales);
  pages[page] = {scales.k, scales.v};
}

}  // namespace attnd
