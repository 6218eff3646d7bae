// Hands out the pages of one pool, to the layer groups that share it.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "attnd/kernels/abi/page.h"
#include "attnd/runtime/cache/layer_groups.h"
#include "attnd/runtime/cache/zeros.h"

namespace attnd {

// A page that is taken is either in use or idle. An idle one can be had back by evicting it, and so counts as free.
class PageAllocator {
 public:
  // It leaves the first `kept_slabs` alone. The groups must outlive it.
  PageAllocator(const LayerGroups& groups, uint64_t bytes, uint32_t kept_slabs = 0);

  // Whether that many more pages can be taken: as things are, and once every idle one is evicted.
  bool has_unused(const PageCounts& pages) const { return taken_.leaves_room_for(pages, *this); }
  bool has_free(const PageCounts& pages) const { return in_use_.leaves_room_for(pages, *this); }
  // Whether giving back that idle page is a step towards room for these: it would serve its group, or help free a slab.
  bool is_in_the_way(PageId page, const PageCounts& pages) const {
    const Slab& slab = slabs_[slab_of(page)];
    return slab.in_use == 0 || std::ssize(spare_[slab.group]) < pages[slab.group];
  }
  // How many times `each` is free, besides `others`.
  uint64_t count_free(const PageCounts& each, const PageCounts& others) const;

  const PageCounts& taken() const { return taken_.pages; }
  const PageCounts& in_use() const { return in_use_.pages; }
  uint64_t unused_bytes() const { return (slab_count_ - taken_.all_slabs) * groups_.slab_bytes(); }

  // A number below `indices()` that no other page has while this one is taken.
  size_t index_of(PageId page) const;
  size_t indices() const { return size_t{slab_count_} * most_slab_pages_; }
  uint8_t group_of(PageId page) const { return slabs_[slab_of(page)].group; }

  // There must be an unused page. It starts idle, and must be idle again to be given back.
  PageId take(uint8_t group);
  void give_back(PageId page);
  void start_using(PageId page);
  void stop_using(PageId page);

  // Whether, since this was last asked, memory that one group had has gone to another.
  bool has_regrouped() { return std::exchange(has_regrouped_, false); }

 private:
  struct Slab {
    uint32_t taken;
    uint32_t in_use;
    uint8_t group;
  };

  // Of the pages in one state, and of the slabs that have any.
  struct Tally {
    PageCounts pages;
    PageCounts slabs;
    int64_t all_slabs = 0;

    void count(uint8_t group, uint32_t& in_slab, int change);
    bool leaves_room_for(const PageCounts& more, const PageAllocator& allocator) const;
  };

  uint32_t slab_of(PageId page) const { return (slab_units_ == 1 ? page : page / slab_units_) - kept_slabs_; }
  uint32_t units_of(uint8_t group) const { return groups_[group].page_bytes / groups_.unit_bytes(); }

  const LayerGroups& groups_;
  uint32_t kept_slabs_;
  uint32_t slab_count_;
  uint32_t slab_units_;
  uint32_t most_slab_pages_ = 0;
  Zeros<Slab> slabs_;
  uint32_t fresh_slab_ = 0;  // none from here on has ever been taken
  std::vector<uint32_t> returned_slabs_;
  std::vector<std::set<PageId>> spare_;  // by group: the unused pages of its slabs
  Tally taken_;
  Tally in_use_;
  bool has_regrouped_ = false;
};

}  // namespace attnd
