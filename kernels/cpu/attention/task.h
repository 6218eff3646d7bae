// An item, with everything that it refers to looked up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/abi/views.h"
#include "attnd/kernels/cpu/attention/slot.h"

namespace attnd::cpu {

// Positions, or tokens of a tile.
struct Range {
  uint32_t begin;
  uint32_t end;

  bool operator==(const Range&) const = default;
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
  // For a caller's pool and tensors, which take the place of `pool` and of the step's pointers.
  const abi::Views* views = nullptr;
  const uint32_t* table = nullptr;   // the row's
  uint64_t* wide_vectors = nullptr;  // counts those appended to attnd's own packed pool

  // One key or value of a caller's pool. Its table was checked when it was planned, but may have changed since.
  std::byte* in_view(uint32_t position, uint32_t head, abi::Side side) const {
    const uint32_t page = std::min(table[position >> layout.page_shift], views->pages - 1);
    return views->cache[side].at(page, position & (layout.page_size() - 1), head);
  }

  // Vector number `index` of a tensor: of `dense`, which has that dtype, or of the view that takes its place.
  template <typename Void>
  Void* vector(abi::TensorView abi::Views::*view, Void* dense, DType dtype, abi::Side side, size_t index) const {
    if (views != nullptr) return (views->*view).at(index);
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    return static_cast<Byte*>(dense) + index * layout.dim(side) * size_of(dtype);
  }

  float& lse(uint32_t index) const {
    return views != nullptr ? *reinterpret_cast<float*>(views->lse.at(index)) : step.lse[index];
  }

  float scale(uint32_t head, abi::Side side) const {
    if (views != nullptr) return views->scales[side].of(head);
    return side == abi::kKey ? step.k_scale : step.v_scale;
  }

  // Where one head's keys or values start, in the page that holds the row's `position`.
  std::byte* side(uint32_t position, uint32_t head, abi::Side side) const {
    if (views != nullptr) return in_view(position & -layout.page_size(), head, side);
    const auto word = static_cast<int32_t>(item.table + (position >> layout.page_shift));
    return pool + layout.side_offset(step.layer, plan[word], head, side);
  }

  Slot slot(uint32_t position, uint32_t head, abi::Side of) const {
    return {layout, side(position, head, of), position, head, of};
  }

  auto words() const {
    return [this](uint32_t word) { return plan[word]; };
  }

  std::span<const float> frequencies() const { return {constants, step.rope_pairs}; }
  float sink(uint32_t query_head) const { return constants[step.rope_pairs + query_head]; }
};

}  // namespace attnd::cpu
