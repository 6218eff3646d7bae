#include "attnd/runtime/cache/page_scales.h"

#include <algorithm>

namespace attnd {

bool PageScales::may_differ(uint32_t layer, const CacheScales& scales) const {
  const auto& [pages, first, is_mixed] = layers_[layer];
  return !pages.empty() && (is_mixed || differ(first, scales));
}

void PageScales::Page::write(const CacheScales& scales, uint32_t begin, uint32_t end) {
  if (k == 0) {
    *this = {scales.k, scales.v, UINT32_MAX};
  } else if (!differ({k, v}, scales)) {
    if (begin <= slots) slots = std::max(slots, end);
  } else if (begin == 0) {
    *this = {scales.k, scales.v, end};
  }
}

PageScales::Page PageScales::at(uint32_t layer, PageId page, const Writes& writes) const {
  if (const auto found = writes.find(page); found != writes.end()) return found->second;
  return layers_[layer].pages.empty() ? Page{} : layers_[layer].pages[page];
}

void PageScales::apply(uint32_t layer, const CacheScales& scales, const Writes& writes) {
  if (writes.empty()) return;
  auto& [pages, first, is_mixed] = layers_[layer];
  if (pages.empty()) {
    pages.resize(pages_);
    first = scales;
  }
  is_mixed |= differ(first, scales);
  for (const auto& [id, page] : writes) pages[id] = page;
}

void PageScales::restore(uint32_t layer, PageId id, const Page& page) {
  apply(layer, {page.k, page.v}, {{id, page}});
  layers_[layer].is_mixed |= page.slots != UINT32_MAX;
}

}  // namespace attnd
