// The memory that attention works in, whatever brings it its tasks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/abi/timeline.h"
#include "attnd/kernels/abi/views.h"
#include "attnd/kernels/cuda/ptx/tagged.h"

namespace attnd::cuda {

// A bulk copy moves a run of tokens: a page, or this many of a larger one. Pages under 8 tokens are gathered.
constexpr uint32_t kLongestRunShift = 5;
constexpr uint32_t kLongestRun = 1U << kLongestRunShift;
constexpr uint32_t kShortestRun = 8;

// A softmax's denominator is sum * 2^top. The two stay apart because top + log2(sum) forgets the sum once top is huge.
struct alignas(8) Denominator {
  float top;
  float sum;
};

// A copy of a step's inputs, for those that lie in host memory. The tag is the command's number plus one. A flag behind
// the copy would need a fence, and with K and V streaming a fence takes 4 µs.
struct Stage {
  Tagged q[abi::kMostStagedQBytes / sizeof(Tagged::bits)];
  Tagged k[abi::kMostStagedKBytes / sizeof(Tagged::bits)];
  Tagged v[abi::kMostStagedKBytes / sizeof(Tagged::bits)];
};

// Every word of a partial result is this until it is written, and again once it is merged. So it too needs no flag and
// no fence. Arithmetic never gives this NaN.
constexpr uint32_t kUnwritten = ~0U;

// What a block's Folds take: the sums of the most queries.
constexpr size_t fold_floats(uint32_t value_width) {
  return size_t{abi::kWideQueries} * std::min(value_width, abi::kMostPlainDim);
}

struct Scratch {
  // By the command's slot, and then by partial result.
  float* sums;  // of weighted values: a padded value each
  Denominator* denominators;

  float* folds;   // by block
  Stage* stages;  // by the command's slot
};

struct alignas(128) Tickets {
  uint32_t count;  // that the throttles have drawn in a command
};

constexpr uint32_t kMostBlocks = 160;

// What a launch's MergeOffers have in common. It is all zeros between launches.
struct OfferBoard {
  alignas(128) uint64_t started;              // blocks
  alignas(128) uint64_t offers[kMostBlocks];  // by block: one more than the first merge that it offers
};

struct Context {
  abi::PoolLayout layout;
  abi::Geometry geometry;
  std::byte* pool;
  std::byte* arena;
  const std::byte* host_arena;
  Scratch scratch;
  Tickets* tickets;           // by slot
  uint64_t* used_prefetches;  // counts the prefetched tiles that a command wanted
  uint64_t* wide_vectors;     // counts those appended to attnd's own packed pool
  uint64_t* timeline;         // by abi::Moment; null unless the kernel keeps one
};

// The pool's layout for its strides, which the compiler can then fold. Its dims are the padded ones.
template <typename V>
constexpr abi::PoolLayout pool_of(const Context& context) {
  const abi::PoolLayout& layout = context.layout;
  return {layout.layers, layout.pages, layout.kv_heads, V::kKeyDim,         layout.page_shift,  V::kCache,
          V::kPacked,    V::kValueDim, V::kLatent,      layout.page_stride, layout.layer_stride};
}

// One instantiation, as the host launches it.
struct Kernel {
  const void* function;
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t tile_tokens;
};

// A CUtensorMap. Its box is a run of one head's keys or values, and lands as that part of a tile.
struct alignas(128) TensorMap {
  std::byte opaque[128];
};

// For a caller's pool. The layout then gives only its sizes, and the arena holds one plan.
struct ViewContext : Context {
  abi::Views views;
  bool has_maps;      // without them, tiles are gathered
  TensorMap maps[2];  // by Side
};

template <typename V>
constexpr const ViewContext& with_views(const Context& context) {
  static_assert(V::kOnViews);
  return static_cast<const ViewContext&>(context);
}

}  // namespace attnd::cuda
