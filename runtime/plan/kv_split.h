#pragma once

#include <algorithm>
#include <cstdint>

#include "attnd/common/rounding.h"

namespace attnd {

// Where positions [begin, end) may be cut: between any two tiles, or into fewer pieces of about as many tiles each.
class KvSplit {
 public:
  KvSplit(uint32_t begin, uint32_t end, uint32_t tile_tokens)
      : begin_(begin),
        end_(end),
        size_(tile_tokens),
        first_(begin / size_),
        tiles_(divide_up(end, size_) - first_),
        pieces_(tiles_) {}

  KvSplit into(uint32_t pieces) const {
    KvSplit coarser = *this;
    coarser.pieces_ = pieces;
    return coarser;
  }

  uint32_t begin() const { return begin_; }
  uint32_t end() const { return end_; }
  uint32_t tiles() const { return tiles_; }
  uint32_t pieces() const { return pieces_; }

  // Where a piece starts, and the one before it ends.
  uint32_t start_of(uint64_t piece) const {
    return std::clamp<uint64_t>((first_ + tiles_ * piece / pieces_) * size_, begin_, end_);
  }

  uint32_t piece_at(uint32_t position) const {
    return ((position / size_ - first_ + uint64_t{1}) * pieces_ - 1) / tiles_;
  }

 private:
  uint32_t begin_;
  uint32_t end_;
  uint32_t size_;
  uint32_t first_;
  uint32_t tiles_;
  uint32_t pieces_;
};

}  // namespace attnd
