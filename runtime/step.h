// The arguments and results of the engine's calls. Fields mean what their namesakes in attention.proto mean.
// Spans need only last until the call that takes them returns.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/abi/page.h"
#include "attnd/kernels/memory.h"

namespace attnd {

enum class Handle : uint64_t {};
using SequenceId = uint64_t;

// A handle, and the number that makes a call safe to repeat. 0 is no number.
struct CallId {
  CallId(Handle of, uint64_t call = 0) : handle(of), number(call) {}  // NOLINT(google-explicit-constructor)

  Handle handle;
  uint64_t number;
};

// Dense and row-major. One in Memory::kHost is copied before `submit` returns. Others are read in place: they must be
// aligned to 16 bytes, hold their values when submitted, and stay as they are until the step is complete.
struct Tensor {
  DType dtype = DType::kUnspecified;
  std::array<uint32_t, 3> shape = {};  // tokens, heads, head_dim
  std::span<const std::byte> data;
  Memory memory = Memory::kHost;
};

struct PageTable {
  uint32_t keep = 0;
  std::span<const PageId> pages;
};

struct Row {
  SequenceId sequence = 0;
  uint32_t position = 0;
  uint32_t tokens = 1;
  bool rewind = false;
  std::optional<PageTable> page_table;
  std::optional<uint32_t> rope_position;
  bool at_end = false;  // the engine gives the position
  // Makes the tokens a tree: for each, an earlier one of the row, or -1 for the cached prefix.
  std::span<const int32_t> parents;
  // Lets `position` be past the length: the layer's group frees all before it, and its shorter layers go on from there.
  bool skips = false;
};

struct Rope {
  std::span<const float> inv_freq;
  bool interleaved = false;
  float magnitude = 1;
};

struct CacheScales {
  float k = 1;
  float v = 1;
  bool as_stored = false;
};

struct AttentionOptions {
  std::optional<float> scale;
  uint32_t window = 0;
  float softcap = 0;
  std::span<const float> sinks;
  std::optional<Rope> rope;
};

// Mapped or device memory of the caller's, for the results to be written in place. Each result that the step has
// needs a span of its exact size, aligned to 16 bytes; the other spans are ignored.
struct Destinations {
  Memory memory = Memory::kDevice;
  std::span<std::byte> out;
  std::span<std::byte> k_rd;
  std::span<std::byte> v_rd;
  std::span<std::byte> lse;
};

// Positions that the backend reads when the step runs, one for each row. Every row then has one token, lies in the
// scheduler's pages, and gives as its `position` the highest that it allows.
struct LatePositions {
  std::span<const int32_t> values;  // in mapped or device memory
};

struct Step {
  uint32_t layer = 0;
  std::span<const Row> rows;
  std::optional<Tensor> q;  // omit to append only
  std::optional<Tensor> k;  // omit both k and v to attend only
  std::optional<Tensor> v;
  AttentionOptions options;
  std::optional<CacheScales> cache_scales;
  DType output_dtype = DType::kUnspecified;  // default: that of the inputs
  bool skip_read_back = false;
  bool return_lse = false;
  std::optional<Destinations> destinations;  // default: host memory that the step's `Pending` owns
  // The step runs after the work that is in this stream, and before what is put there once `submit` has returned.
  std::optional<CudaStream> stream;
  std::optional<LatePositions> late_positions;
};

struct CacheRead {
  SequenceId sequence = 0;
  uint32_t layer = 0;
  uint32_t position = 0;
  uint32_t tokens = 0;
  std::optional<CacheScales> cache_scales;
  DType output_dtype = DType::kUnspecified;  // default: F32
  bool to_end = false;                       // the engine gives `tokens`
};

// Of a step, or of a cache read, which has k_rd and v_rd alone.
struct Outputs {
  std::optional<Tensor> out;
  std::optional<Tensor> k_rd;
  std::optional<Tensor> v_rd;
  std::optional<Tensor> lse;  // F32, of shape {tokens, q_heads, 1}
  uint32_t free_pages = 0;
  // A row whose late position was out of bounds. Such rows wrote nothing to the cache, and their results mean nothing.
  std::optional<uint32_t> stray_row;
};

// A step's way through the backend, as the host saw it.
struct Times {
  std::chrono::steady_clock::time_point begun;  // it was planned, the ring had room, and the step before it was done
  std::chrono::steady_clock::time_point done;
  uint32_t merged_rows = 0;  // of all the steps that ran as one, if this was the first of them
};

struct Opened {
  Handle handle;
  bool resumed;
  bool fenced = false;  // the name's earlier client had not detached
};

// A numbered call that the engine remembers.
struct Verdict {
  uint64_t call;
  bool accepted;
};

struct Lineage {
  uint64_t id = 0;
  uint64_t changes = 0;
  std::optional<uint64_t> copied_at;
};

struct SequenceInfo {
  SequenceId id;
  std::vector<uint32_t> lengths;  // by layer; empty in the scheduler's pages
  uint32_t pages;
  std::vector<CacheScales> scales;  // likewise, on an FP8 cache
  Lineage lineage;
  std::vector<uint32_t> firsts;  // by layer, if any has a window: the first position that it still holds
  bool swapped;
  std::chrono::milliseconds idle;  // since it was started, or last in a step
};

struct NameInfo {
  std::string name;
  std::chrono::milliseconds lease;
  uint32_t sequences;
  uint32_t scheduler_sequences;  // of those, the ones in the scheduler's pages
  uint64_t pages;                // entries in the others' tables
  uint64_t tag;
  Lineage lineage;
  bool detached;
  std::chrono::milliseconds idle;  // since its last call
};

struct Truncation {
  uint32_t layer = 0;
  std::span<const SequenceId> sequences;
  std::span<const uint32_t> lengths;  // one for each
};

// Of a sequence's tokens from `position` on, those to keep, in every layer.
struct KeptPath {
  SequenceId sequence = 0;
  uint32_t position = 0;
  std::span<const uint32_t> tokens;  // counted from `position`, and rising
};

// Stands for a page's tokens and all before them, under one set of weights.
using PageKey = std::array<std::byte, 32>;

// Takes the next bytes of a saved cache. What it throws passes through to the caller.
using Sink = std::function<void(std::span<const std::byte> bytes)>;
// Fills in as many of the next bytes as it can at once, and returns their number, which is 0 only at the end.
using Source = std::function<size_t(std::span<std::byte> bytes)>;

// Has the last word on a restore whose file has passed every check. What it throws ends the restore, with no change.
using Confirmation = std::function<void()>;

// What a saved cache has, or what of it was restored.
struct Contents {
  uint64_t names = 0;
  uint64_t sequences = 0;
  uint64_t published_pages = 0;
  uint64_t bytes = 0;  // of the whole file
};

}  // namespace attnd
