#pragma once

#include "attnd/kernels/abi/plan.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/runtime/plan/kv_split.h"

namespace attnd {

struct PlannerConfig {
  // With batch invariance, rows are cut whether or not the step needs it, so pieces are long enough to hide their
  // merges.
  static constexpr uint32_t kInvariantPieceTiles = 8;

  // For an item of a row that has `slices` items a K/V head. Splits that depend on the row alone, and merges in a fixed
  // order, give it the same bits in any company.
  KvSplit split_of(uint32_t begin, uint32_t end, uint32_t slices = 1) const {
    const KvSplit split(begin, end, geometry.tile_tokens);
    if (!batch_invariant) return split;
    const uint32_t to_fill_the_blocks = geometry.blocks / (slices * layout.kv_heads);
    return split.into(std::max(1U, std::min(to_fill_the_blocks, split.tiles() / kInvariantPieceTiles)));
  }

  abi::Geometry geometry;
  abi::PoolLayout layout;
  bool batch_invariant;
};

}  // namespace attnd
