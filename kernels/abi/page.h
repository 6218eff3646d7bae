// How tables and plans name the pool's pages.
#pragma once

#include <cstdint>

namespace attnd {

using PageId = uint32_t;

struct PageCopy {
  PageId from;
  PageId to;
};

}  // namespace attnd
