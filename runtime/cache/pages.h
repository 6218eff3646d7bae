// The engine's own pages, and how many sequences hold each.
#pragma once

#include <cstdint>
#include <vector>

#include "attnd/kernels/abi/page.h"

namespace attnd {

// A page is free as soon as its last holder lets go. Commands in flight may still use it, which is safe because a
// command that writes to a layer starts only after the earlier ones on that layer are complete.
class PageAllocator {
 public:
  // Hands out [first, first + count).
  PageAllocator(PageId first, uint32_t count) : first_(first), count_(count) {}

  uint32_t free_pages() const { return count_ - holders_.size() + returned_.size(); }
  uint32_t holders(PageId page) const { return holders_[page - first_]; }

  // There must be a free page.
  PageId take() {
    if (returned_.empty()) {
      returned_.push_back(first_ + holders_.size());
      holders_.push_back(0);
    }
    const PageId page = returned_.back();
    returned_.pop_back();
    share(page);
    return page;
  }

  void share(PageId page, uint32_t more_holders = 1) { holders_[page - first_] += more_holders; }

  void let_go(PageId page) {
    if (--holders_[page - first_] == 0) returned_.push_back(page);
  }

 private:
  PageId first_;
  uint32_t count_;
  std::vector<uint32_t> holders_;  // of the pages that have ever been taken
  std::vector<PageId> returned_;
};

// A set of pages that costs a bit a page, and empties in the time that it took to fill.
class PageSet {
 public:
  explicit PageSet(uint32_t pages) : marked_(pages) {}

  size_t size() const { return members_.size(); }
  bool contains(PageId page) const { return marked_[page]; }

  void insert(PageId page) {
    if (!marked_[page]) members_.push_back(page);
    marked_[page] = true;
  }

  void clear() {
    for (const PageId page : members_) marked_[page] = false;
    members_.clear();
  }

 private:
  std::vector<bool> marked_;
  std::vector<PageId> members_;
};

}  // namespace attnd
