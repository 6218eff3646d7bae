// Under batch invariance, where a row's positions are cut: into pieces of about as many tiles each.
#pragma once

#include <algorithm>
#include <cstdint>

namespace attnd::parallel {

struct KvSplit {
  uint32_t begin;
  uint32_t end;
  uint32_t tile_shift;
  uint32_t pieces = 1;

  constexpr uint32_t tiles() const { return ((end - 1) >> tile_shift) - (begin >> tile_shift) + 1; }

  // Where a piece starts, and the one before it ends.
  constexpr uint32_t start_of(uint32_t piece) const {
    const uint32_t before = tiles() / pieces * piece + tiles() % pieces * piece / pieces;
    return std::min(std::max(((begin >> tile_shift) + before) << tile_shift, begin), end);
  }

  constexpr uint32_t piece_at(uint32_t position) const {
    return (((position >> tile_shift) - (begin >> tile_shift) + uint64_t{1}) * pieces - 1) / tiles();
  }
};

}  // namespace attnd::parallel
