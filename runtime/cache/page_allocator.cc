#include "attnd/runtime/cache/page_allocator.h"

#include <algorithm>

#include "attnd/common/rounding.h"

namespace attnd {

PageAllocator::PageAllocator(const LayerGroups& groups, uint64_t bytes, uint32_t kept_slabs)
    : groups_(groups),
      kept_slabs_(kept_slabs),
      slab_count_(bytes / groups.slab_bytes() - kept_slabs),
      slab_units_(groups.slab_bytes() / groups.unit_bytes()),
      slabs_(slab_count_),
      spare_(groups.size()) {
  for (uint32_t group = 0; group < groups.size(); ++group)
    most_slab_pages_ = std::max(most_slab_pages_, groups[group].slab_pages);
}

void PageAllocator::Tally::count(uint8_t group, uint32_t& in_slab, int change) {
  const int64_t more_slabs = in_slab == 0 || in_slab + change == 0 ? change : 0;
  in_slab += change;
  pages[group] += change;
  slabs[group] += more_slabs;
  all_slabs += more_slabs;
}

// A group that gives pages back may not empty a slab, so it is taken to keep its own.
bool PageAllocator::Tally::leaves_room_for(const PageCounts& more, const PageAllocator& allocator) const {
  int64_t needed = 0;
  for (uint32_t group = 0; group < allocator.groups_.size(); ++group) {
    const int64_t all = std::max<int64_t>(pages[group] + more[group], 0);
    needed += std::max(slabs[group], divide_up(all, int64_t{allocator.groups_[group].slab_pages}));
  }
  return needed <= allocator.slab_count_;
}

uint64_t PageAllocator::count_free(const PageCounts& each, const PageCounts& others) const {
  if (groups_.size() == 1) return std::max<int64_t>(slab_count_ - in_use_.pages[0] - others[0], 0);
  return highest_passing(indices(), [&](int64_t times) {
    PageCounts all = others;
    for (uint32_t group = 0; group < groups_.size(); ++group) all[group] += times * each[group];
    return has_free(all);
  });
}

size_t PageAllocator::index_of(PageId page) const {
  if (slab_units_ == 1) return slab_of(page);
  return size_t{slab_of(page)} * most_slab_pages_ + page % slab_units_ / units_of(group_of(page));
}

// The lowest spare page goes first, so that the higher slabs empty.
PageId PageAllocator::take(uint8_t group) {
  PageId page = 0;
  if (spare_[group].empty()) {
    const bool is_fresh = returned_slabs_.empty();
    const uint32_t slab = is_fresh ? fresh_slab_++ : returned_slabs_.back();
    if (!is_fresh) returned_slabs_.pop_back();
    has_regrouped_ |= std::exchange(slabs_[slab].group, group) != group && !is_fresh;
    page = (kept_slabs_ + slab) * slab_units_;
    for (uint32_t i = 1; i < groups_[group].slab_pages; ++i) spare_[group].insert(page + i * units_of(group));
  } else {
    page = spare_[group].extract(spare_[group].begin()).value();
  }
  taken_.count(group, slabs_[slab_of(page)].taken, 1);
  return page;
}

void PageAllocator::give_back(PageId page) {
  Slab& slab = slabs_[slab_of(page)];
  std::set<PageId>& spare = spare_[slab.group];
  taken_.count(slab.group, slab.taken, -1);
  if (slab.taken > 0) {
    spare.insert(page);
    return;
  }
  returned_slabs_.push_back(slab_of(page));
  if (spare.empty()) return;
  const PageId first = page - page % slab_units_;
  spare.erase(spare.lower_bound(first), spare.lower_bound(first + slab_units_));
}

void PageAllocator::start_using(PageId page) {
  Slab& slab = slabs_[slab_of(page)];
  in_use_.count(slab.group, slab.in_use, 1);
}

void PageAllocator::stop_using(PageId page) {
  Slab& slab = slabs_[slab_of(page)];
  in_use_.count(slab.group, slab.in_use, -1);
}

}  // namespace attnd
