#pragma once

#include <cstdint>
#include <span>

#include "attnd/kernels/abi/page.h"

namespace attnd {

// Some entries of a page table.
struct TableRange {
  uint64_t id = 0;  // ranges with the same id agree on each entry that both have
  uint32_t first = 0;
  std::span<const PageId> pages;

  uint32_t end() const { return first + pages.size(); }
  // Entries [from, to), which it must have.
  TableRange part(uint32_t from, uint32_t to) const { return {id, from, pages.subspan(from - first, to - from)}; }
};

}  // namespace attnd
