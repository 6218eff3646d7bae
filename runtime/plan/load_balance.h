// Assigns a command's attend items to the blocks, whole or in pieces.
#pragma once

#include <span>
#include <vector>

#include "attnd/kernels/abi/plan.h"
#include "attnd/runtime/plan/kv_split.h"

namespace attnd {

// A share of an attend item's positions, and who takes it.
struct Piece {
  uint32_t block;
  uint32_t begin;
  uint32_t end;
};

// An attend item on its way to the blocks.
struct Part {
  abi::Item item;
  KvSplit split;        // its row's
  uint32_t column = 0;  // where its queries start among its prefix tree's
  uint32_t joined = 1;  // the parts from this one on that make up its queries' results; 0 if an earlier one counts it
  std::span<const Piece> pieces;

  uint32_t first_cut() const { return split.piece_at(item.begin); }
  uint32_t most_pieces() const { return split.piece_at(item.end - 1) + 1 - first_cut(); }
};

// Both set each part's pieces, to a span of what they return.

// Gives every block the same share, and makes fewer cuts than there are blocks.
[[nodiscard]] std::vector<Piece> assign_evenly(std::span<Part> parts, const abi::Geometry& geometry);
// Makes every cut that a part allows, and gives each piece to the block that has least.
[[nodiscard]] std::vector<Piece> assign_every_piece(std::span<Part> parts, const abi::Geometry& geometry);

}  // namespace attnd
