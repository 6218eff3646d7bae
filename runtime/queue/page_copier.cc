#include "attnd/runtime/queue/page_copier.h"

#include <algorithm>

namespace attnd {

PageCopier::PageCopier(Backend& backend, const CacheConfig& cache, const LayerGroups& groups) : backend_(backend) {
  for (uint32_t group = 0; group < groups.size(); ++group) {
    layouts_[kPool].push_back(groups.layout(group, cache.bytes));
    layouts_[kHostTier].push_back(groups.layout(group, cache.host_bytes));
  }
}

PagePlace PageCopier::place_of(Tier tier, uint8_t group, PageId page) const {
  const abi::PoolLayout& layout = layouts_[tier][group];
  return {(tier == kPool ? backend_.pool() : backend_.host_pool()) + layout.page_offset(0, page), layout.layer_stride};
}

void PageCopier::copy(std::span<const Copy> copies) const { backend_.copy_all(bytes_of(copies)); }

// Pieces that are neighbours at both ends become one.
std::vector<ByteCopy> PageCopier::bytes_of(std::span<const Copy> copies) const {
  std::vector<ByteCopy> pieces;
  for (const auto& [group, to, from] : copies) {
    const abi::PoolLayout& of_group = layout(group);
    for (uint32_t layer = 0; layer < of_group.layers; ++layer) {
      pieces.push_back({to.first_layer + layer * to.layer_stride, from.first_layer + layer * from.layer_stride,
                        of_group.page_bytes()});
    }
  }
  std::ranges::sort(pieces, {}, &ByteCopy::to);
  std::vector<ByteCopy> joined;
  for (const ByteCopy& piece : pieces) {
    ByteCopy* last = joined.empty() ? nullptr : &joined.back();
    if (last && last->to + last->bytes == piece.to && last->from + last->bytes == piece.from) {
      last->bytes += piece.bytes;
    } else {
      joined.push_back(piece);
    }
  }
  return joined;
}

std::vector<ByteCopy> PageCopier::bytes_of(std::span<const PageMove> moves) const {
  std::vector<Copy> copies;
  for (const auto& [id, group, to, in] : moves) {
    const Tier from = to == kPool ? kHostTier : kPool;
    copies.push_back({group, place_of(to, group, in[to]), place_of(from, group, in[from])});
  }
  return bytes_of(copies);
}

}  // namespace attnd
