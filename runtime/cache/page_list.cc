#include "attnd/runtime/cache/page_list.h"

#include <algorithm>
#include <atomic>

namespace attnd {
namespace {

uint64_t new_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

void PageList::write(size_t first, std::span<const PageId> pages) {
  if (pages.empty()) return;
  const size_t end = first + pages.size();
  size_t same = std::min(end, written_) - first;
  if (written_ == 0 || !std::ranges::equal(pages.first(same), std::span(storage_.get() + first, same))) {
    move_to_new_storage(size_, std::max(size_, end));
    id_ = new_id();
    same = 0;
  } else if (end > capacity_) {
    move_to_new_storage(written_, end);
  }
  std::ranges::copy(pages.subspan(same), storage_.get() + first + same);
  size_ = std::max(size_, end);
  written_ = std::max(written_, end);
}

void PageList::truncate(size_t size) {
  size_ = size;
  if (size >= capacity_ / 3) return;
  move_to_new_storage(size, size);
  id_ = new_id();
}

void PageList::move_to_new_storage(size_t kept, size_t room) {
  capacity_ = room + room / 2;
  auto storage = std::make_shared_for_overwrite<PageId[]>(capacity_);
  std::copy_n(storage_.get(), kept, storage.get());
  storage_ = std::move(storage);
  written_ = kept;
}

}  // namespace attnd
