// An item, with everything that it refers to looked up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/pool.h"

namespace attnd::cpu {

// Positions, or tokens of a tile.
struct Range {
  uint32_t begin;
  uint32_t end;

  bool empty() const { return begin >= end; }
  // The nearest part of `bounds`: empty, and at one end of them, if the two do not meet.
  Range within(Range bounds) const {
    return {std::clamp(begin, bounds.begin, bounds.end), std::clamp(end, bounds.begin, bounds.end)};
  }
};

struct Task {
  const abi::Item& item;
  const abi::StepArgs& step;
  const abi::PoolLayout& layout;
  std::byte* pool;
  const uint32_t* plan;    // as 32-bit words
  const float* constants;  // the step's

  // Where one head's keys or values start, in the page that holds the row's `position`.
  std::byte* side(uint32_t position, uint32_t head, abi::Side side) const {
    const uint32_t word = item.table + (position >> layout.page_shift);
    return pool + layout.side_offset(step.layer, plan[word], head, side);
  }

  std::span<const float> frequencies() const { return {constants, step.rope_pairs}; }
  float sink(uint32_t query_head) const { return constants[step.rope_pairs + query_head]; }
};

}  // namespace attnd::cpu
