// Under batch invariance, the positions of every query are cut into pieces at the same places. Each piece is computed
// from nothing, and the query's result is their left fold. So its bits are the same whichever items have the pieces.
//
// The first two pieces have 512 positions, so that a short row still has several blocks. Then they have 1,024, up to
// 16,384, and 2,048, up to 65,536. From there on each doubling of the position has 16. Longer pieces would divide less
// evenly among the blocks, and shorter ones would take more scratch.
#pragma once

#include <algorithm>
#include <bit>

#include "attnd/kernels/abi/plan.h"

namespace attnd::abi {

// Each of these is of the piece that has `position`.
constexpr uint32_t piece_shift(uint32_t position) {
  return position < 1024 ? 9 : position < 16384 ? 10 : std::max<uint32_t>(std::bit_width(position), 16) - 5;
}

constexpr uint32_t piece_begin(uint32_t position) { return position & ~0U << piece_shift(position); }
constexpr uint32_t piece_end(uint32_t position) { return piece_begin(position) + (1U << piece_shift(position)); }

constexpr uint32_t piece_number(uint32_t position) {
  const uint32_t shift = piece_shift(position);
  return (position >> shift) + (shift < 11 ? shift - 9 : 9 + 16 * (shift - 11));
}

// How many pieces have any of [begin, end), which must not be empty.
constexpr uint32_t pieces_in(uint32_t begin, uint32_t end) { return piece_number(end - 1) - piece_number(begin) + 1; }

constexpr bool has_several_pieces(const Item& item) { return piece_end(item.begin) < item.end; }

// How many partial results an attend item writes for each query, if it writes any.
constexpr uint32_t results_of(const Item& item) {
  return item.cuts == Cuts::kApart ? pieces_in(item.begin, item.end) : 1;
}

}  // namespace attnd::abi
