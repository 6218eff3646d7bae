// How tables and plans name the pool's pages.
#pragma once

#include <cstdint>

namespace attnd {

using PageId = uint32_t;

struct PageCopy {
  PageId from;
  PageId to;
};

struct SlotCopy {
  PageCopy pages;
  uint32_t from_position;
  uint32_t to_position;
};

}  // namespace attnd
