// A case's data, and the steps that send it.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "attnd/bench/kernel/cases.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/step.h"

namespace attnd::bench {

using Bytes = std::vector<std::byte>;

// A step's q, k and v, or its out, k_rd and v_rd, which have the same shapes.
template <typename T>
using Qkv = std::array<T, 3>;
enum Part : uint8_t { kQ, kK, kV };

// What tells one step of a run from another.
struct Turn {
  uint32_t layer;
  uint32_t input;

  auto operator<=>(const Turn&) const = default;
};

// Rows live in scheduler pages, in shuffled order. All that precedes a row's own tokens, its history, is cut from one
// block of noise at random offsets, so that gigabytes of cache cost megabytes of host memory.
class Workload {
 public:
  // Powers of two, so that the FP8 value to expect does not depend on how the division was done.
  static constexpr CacheScales kScales = {1.0F / 64, 1.0F / 32};

  // The pool has `pool_pages`, or just those that the rows need.
  explicit Workload(Case shape, uint32_t pool_pages = 0);

  const Case& shape() const { return shape_; }
  const CacheConfig& cache() const { return cache_; }
  std::span<const std::byte> noise() const { return noise_; }
  const std::vector<Qkv<Bytes>>& inputs() const { return inputs_; }

  // Hands `send` the append-only steps that set the page tables and write every history. Their tensors lie in `noise`.
  void load_histories(const std::function<void(const Step&)>& send) const;

  // Layers take turns. Inputs change from step to step, and for each layer from round to round, so that a stale input
  // or a lost append gives a wrong result.
  Turn turn(uint64_t step) const;
  // Its tensors lie in `inputs`.
  Step step(Turn turn) const;
  Step step_of_row(Turn turn, uint32_t row) const;
  const std::vector<PageId>& table(uint32_t row) const { return tables_[row]; }

  // The key or value [kv_heads, head_dim] that a row has at `position` in this turn, or the query of a token of its
  // own.
  std::span<const std::byte> token(Turn turn, uint32_t row, uint32_t position, Part part) const;
  // Where a row's tokens start among the step's.
  uint32_t first_token(uint32_t row) const { return first_tokens_[row]; }

 private:
  size_t token_bytes(Part part) const;
  uint32_t piece_tokens() const;
  std::span<const std::byte> history(uint32_t layer, uint32_t row, uint32_t position, Part part) const;
  Tensor tensor(Part part, std::span<const std::byte> data) const;
  Step append_step(uint32_t layer, std::span<const Row> rows, std::span<const std::byte> k,
                   std::span<const std::byte> v) const;

  Case shape_;
  CacheConfig cache_;
  std::span<const std::byte> noise_;
  std::vector<Qkv<Bytes>> inputs_;
  std::vector<Row> rows_;
  std::vector<std::vector<PageId>> tables_;
  std::vector<uint32_t> first_tokens_;
};

// A case's cache, but for its size.
CacheConfig cache_layout(const Case& shape);

}  // namespace attnd::bench
