// The shapes that the benchmark knows.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "attnd/kernels/abi/dtype.h"

namespace attnd::bench {

struct RowShape {
  uint32_t context;  // the step's own tokens included
  uint32_t tokens = 1;

  uint32_t position() const { return context - tokens; }
};

struct Case {
  std::string name;
  std::vector<std::string> groups;
  std::vector<RowShape> rows;
  uint32_t q_heads = 32;
  uint32_t kv_heads = 8;
  uint32_t head_dim = 128;
  DType dtype = DType::kBF16;  // of the inputs and the results
  bool fp8 = false;            // the cache; otherwise it is `dtype` too
  bool packed = false;
  uint32_t page_size = 16;
  uint32_t window = 0;
  uint32_t shared = 0;  // leading tokens, in whole pages, that all rows have in common
  bool batch_invariant = false;
  bool compute_bound = false;  // timed in short bursts, and only back to back
  bool fills_memory = false;   // the rows' pages lie all over a pool of the engine's default size
  uint32_t fixed_layers = 0;   // 0 means enough to defeat the caches

  DType cache_dtype() const { return fp8 ? DType::kFP8 : dtype; }
  uint32_t tokens() const;
  uint32_t layers() const;
  // The first position that the token at `position` attends to.
  uint32_t first_seen(uint32_t position) const { return window != 0 && position >= window ? position + 1 - window : 0; }
  // The K and V that a step must read, with what rows share counted once.
  uint64_t kv_bytes() const;
  // Of the scores that no mask hides.
  uint64_t flops() const;
};

// The cases whose name, or one of whose groups, a regular expression matches in full.
// Throws std::invalid_argument for a pattern that is broken or matches nothing.
std::vector<Case> select_cases(std::span<const std::string> patterns);

}  // namespace attnd::bench
