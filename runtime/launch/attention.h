// Attention on the caller's own paged cache, for an engine that owns its GPU and its pages.
//
//   ops::Attention attention({.q_heads = 32, .kv_heads = 8, .head_dim = 128, .page_size = 16, .gpu = 0});
//   attention.plan(tables, stream).value();  // once a step
//   attention.run(layer, stream).value();    // once a layer
//
// On a GPU, `plan` and `run` each launch one kernel, wait for nothing, and can be captured in a CUDA graph. An object
// has one plan and one scratch, so its calls must run one after another; use an object for each stream.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "attnd/common/fork_guard.h"
#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/memory.h"
#include "attnd/runtime/result.h"

namespace attnd::ops {

struct Config {
  uint32_t q_heads;
  uint32_t kv_heads;
  uint32_t head_dim;
  uint32_t page_size;
  std::optional<int> gpu;  // none for the CPU; every pointer below is to this device's memory
  uint32_t max_rows = 256;
  uint32_t max_tokens = 8192;
  uint32_t window = 0;  // how many positions a token sees, its own included; 0 for all
  bool batch_invariant = false;
  uint32_t v_dim = 0;   // of v and out, up to head_dim; 0 means head_dim
  uint32_t chunk = 0;   // in place of a window: a token sees only the positions since the last multiple of this
  bool latent = false;  // the values are the first v_dim of each key, so there is no v and no v_cache
};

// A strided tensor. Strides are in elements.
template <size_t kRank>
struct View {
  void* data;
  DType dtype;
  std::array<int64_t, kRank> shape;
  std::array<int64_t, kRank> strides;
};

struct Tables {
  const int32_t* page_table;  // [rows, width]; it must stay as it is until the plan's runs are over
  int64_t rows;
  int64_t width;
  int64_t row_stride;
  const int32_t* lengths;           // [rows], this step's tokens included
  const int32_t* starts = nullptr;  // [rows + 1]; null for one token a row
  // For each token, an earlier one of its row or -1 for the cached prefix. It may be left out if no row is a tree.
  std::optional<std::span<const int32_t>> parents = std::nullopt;
};

// What an FP8 cache's keys or values must be multiplied by.
struct Scale {
  float value = 1;
  std::span<const float> on_device;  // takes the place of `value`: one for all K/V heads, or one for each
};

// A pool of bf16 in attnd's lossless packed form. Each page has `Attention::packed_page_bytes`, and starts as zeros.
struct PackedCache {
  void* data;
  int64_t pages;
  int64_t page_stride;  // in bytes
};

// One layer's tensors and options.
struct Layer {
  View<3> q;                   // [tokens, q_heads, head_dim]
  std::optional<View<3>> k;    // [tokens, kv_heads, head_dim]; with no k and v, it only attends
  std::optional<View<3>> v;    // [tokens, kv_heads, v_dim]
  View<4> k_cache;             // [pages, page_size, kv_heads, head_dim]
  View<4> v_cache;             // likewise, with v_dim
  View<3> out;                 // [tokens, q_heads, v_dim]
  std::optional<View<2>> lse;  // F32 [tokens, q_heads]

  std::optional<float> scale;  // by default 1 / sqrt(head_dim)
  float softcap = 0;
  std::optional<std::span<const float>> sinks;  // [q_heads]
  std::optional<std::array<Scale, 2>> cache_scales;
  std::optional<PackedCache> packed;  // takes the place of `k_cache` and `v_cache`
};

class Device;

// Wrong arguments are refused at once. Wrong contents of a tensor are found on the device, and refused as
// `bad-position`, or `malformed` for parents: on the CPU by the call that finds them, and on a GPU by `check`. A
// failure of the device is thrown as EngineError.
class Attention {
 public:
  // Throws std::invalid_argument for a wrong setting.
  explicit Attention(const Config& config);
  Attention(Attention&&) noexcept;
  ~Attention();

  Result<> plan(const Tables& tables, CudaStream stream = nullptr);
  // Appends k and v, and then attends, as the last plan says.
  Result<> run(const Layer& layer, CudaStream stream = nullptr);
  // Waits for the stream, and refuses the first thing that the device has found wrong since the last check.
  Result<> check(CudaStream stream = nullptr);

  // Refused unless keys and values both have a dim of 64, 128 or 256, and a page has 8 tokens or more.
  Result<uint32_t> packed_page_bytes() const;

  const Config& config() const { return config_; }
  // How many have been made. A call that is refused for what a tensor holds has still made one.
  uint64_t plans() const { return plans_; }

 private:
  Device& device() const;

  Config config_;
  uint64_t plans_ = 0;
  ForkGuard fork_guard_;
  std::unique_ptr<Device> device_;
};

}  // namespace attnd::ops
