// One key or value in attnd's own layout, to and from its plain bits, whether the pool swizzles or packs it.
#pragma once

#include <cstddef>

#include "attnd/kernels/abi/pool.h"

namespace attnd::cpu {

struct Slot {
  const abi::PoolLayout& layout;
  std::byte* first;  // at the layout's `side_offset`
  uint32_t position;
  uint32_t head;
  abi::Side side;

  // Both have the vector's padding too. The first returns how many of its spans are wide.
  uint32_t write(const std::byte* bits) const;
  void read(std::byte* bits) const;
};

}  // namespace attnd::cpu
