// A sequence's page table. Steps in flight and the arena refer to its entries, so an entry is never changed in place.
#pragma once

#include <memory>
#include <span>

#include "attnd/kernels/abi/page.h"

namespace attnd {

// Growing costs only the new entries, on average. Giving an entry another page than it once had costs a copy of all.
class PageList {
 public:
  PageList() = default;
  PageList(const PageList& other) { write(0, other.entries()); }
  PageList& operator=(const PageList&) = delete;

  size_t size() const { return size_; }
  PageId operator[](size_t entry) const { return entries()[entry]; }
  std::span<const PageId> entries() const { return {storage_.get(), size_}; }

  // While its id stays the same, an entry has the same page every time that the list has that entry.
  uint64_t id() const { return id_; }
  // Keeps what `entries` has returned as it is.
  std::shared_ptr<const void> hold() const { return storage_; }

  // Sets the entries from `first` on, which is at most the size.
  void write(size_t first, std::span<const PageId> pages);
  void truncate(size_t size);

 private:
  void move_to_new_storage(size_t kept, size_t room);

  std::shared_ptr<PageId[]> storage_;
  size_t size_ = 0;
  size_t written_ = 0;  // those past the size may still be in use
  size_t capacity_ = 0;
  uint64_t id_ = 0;
};

}  // namespace attnd
