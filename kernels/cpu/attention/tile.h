// The arithmetic of attention, a tile of tokens at a time, in the widest vectors that this CPU has.
#pragma once

#include <array>

#include "attnd/kernels/cpu/attention/softmax.h"
#include "attnd/kernels/cpu/attention/task.h"

namespace attnd::cpu {

constexpr uint32_t kTileTokens = 64;

// A worker's F32 matrices, row-major. Rows that hold a query, key or value are padded to their width.
struct alignas(64) Workspace {
  template <size_t kRows, size_t kColumns>
  using Matrix = std::array<float, kRows * kColumns>;

  Matrix<abi::kWideQueries, abi::kLatentDim> queries;
  Matrix<abi::kWideQueries, abi::kMaxHeadDim> means;
  Matrix<abi::kWideQueries, kTileTokens> weights;  // first scores, and then what each value adds to a mean
  Matrix<kTileTokens, abi::kLatentDim> tile;       // first keys, and then values
  Matrix<abi::kLatentDim, kTileTokens> transposed_keys;
  std::array<Softmax, abi::kWideQueries> softmaxes;
  std::array<Range, abi::kWideQueries> visible;  // the positions that each query sees, but for a tree's other branches
  // Multiples of 64.
  size_t key_width;
  size_t value_width;

  float* query(size_t index) { return &queries[index * key_width]; }
  float* mean(size_t index) { return &means[index * value_width]; }
};

// Adds `positions`, at most a tile of them, to the softmaxes and means of the item's queries. Meanwhile it starts to
// fetch the `next` ones from memory.
void attend_tile(const Task& task, Range positions, Range next, Workspace& work);

// The instruction set that `attend_tile` uses, by Highway's name for it.
const char* vector_target();

}  // namespace attnd::cpu
