// What an engine is started with, and what it says of itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "attnd/kernels/abi/dtype.h"

namespace attnd {

enum class BackendChoice : uint8_t { kAuto, kCuda, kCpu };

struct LayerConfig {
  uint32_t kv_heads;
  uint32_t head_dim;   // a multiple of 4, up to 512, or 576 if it is latent
  uint32_t v_dim = 0;  // of v and out: a multiple of 4, up to head_dim, which 0 stands for
  // With either of these, the layer gives back the pages that it can no longer see.
  uint32_t window = 0;  // how many positions a token sees, its own included
  uint32_t chunk = 0;   // a token sees only the positions since the last multiple of this
  bool latent = false;  // there is no v: the values are the first v_dim of each key

  uint32_t value_dim() const { return v_dim != 0 ? v_dim : head_dim; }
  bool operator==(const LayerConfig&) const = default;
};

struct CacheConfig {
  uint32_t layers = 1;
  uint32_t kv_heads = 8;
  uint32_t head_dim = 128;  // a multiple of 4, up to 512
  DType dtype = DType::kBF16;
  uint32_t page_size = 16;  // a power of two, up to 256
  // The pool's size, in pages or else in bytes. With neither: 90% of the GPU's free memory, or 1 GiB on the CPU.
  uint32_t pages = 0;
  uint64_t bytes = 0;
  uint32_t scheduler_pages = 0;  // of those, the ones that the engine never allocates
  // Keeps every bit in 12.25 a value. It needs bf16, a head dim of 64, 128 or 256, and pages of 8 tokens or more.
  bool packed = false;
  // For layers that differ. It overrides the first three settings, which then describe layer 0.
  std::vector<LayerConfig> by_layer;
  uint64_t host_bytes = 0;  // of pinned memory, for evicted prefixes and for sequences that are swapped out

  // Its v_dim is filled in.
  LayerConfig layer(uint32_t number) const {
    LayerConfig one = by_layer.empty() ? LayerConfig{kv_heads, head_dim} : by_layer[number];
    one.v_dim = one.value_dim();
    return one;
  }
};

struct Limits {
  uint32_t rows = 1024;     // a step
  uint32_t tokens = 65536;  // a step
  uint32_t q_heads = 256;
  uint32_t context = 1U << 20;  // tokens a sequence
  uint32_t sequences = 16384;
  uint32_t names = 4096;
  uint64_t table_entries = 1U << 25;    // in all sequences' page tables
  uint64_t message_bytes = 256U << 20;  // a call's input tensors, or its results
};

// Ways to reach rare states, and to look inside. They are for attnd's own tests and benchmark, and may change.
struct TestHooks {
  uint64_t first_command = 0;          // where the ring's counters start
  bool poison = false;                 // the engine's pages and scratch start as NaN
  std::optional<uint64_t> hang_after;  // the backend stops answering after this many steps
  bool keeps_timeline = false;         // the kernel notes when a command passes each stage
};

struct EngineConfig {
  BackendChoice backend = BackendChoice::kAuto;
  CacheConfig cache;
  Limits limits;
  bool batch_invariant = false;
  // The kernel leaves the GPU after this much silence, and the next step brings it back. None means never.
  std::optional<std::chrono::nanoseconds> park_after = std::chrono::milliseconds(50);
  // Between steps, a resident kernel fetches the first K and V of the likely next one. It changes no result.
  bool look_ahead = true;
  bool keeps_times = false;  // for Pending::times, at two readings of the clock a step
  uint32_t cpu_threads = 0;  // 0 means one a core
  // The backend has failed if it answers nothing for this long, beyond a generous allowance for the work it was given.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(10);
  // Called once, on the engine's own thread, if the backend fails. It must not destroy the engine.
  std::function<void(const std::string& cause)> on_failure;
  TestHooks test_hooks;
  // Called on the same thread, once a name's lease has run out and its sequences are released.
  std::function<void(const std::string& name, size_t sequences)> on_expiry;
  // CUDA's number for the GPU, by default 0. With one given, the engine never falls back to the CPU.
  std::optional<int> gpu;
};

// Layers that are alike, and so have their pages together.
struct GroupInfo {
  LayerConfig shape;
  std::vector<uint32_t> layers;
  uint64_t page_bytes;  // in all of them
  uint64_t used_pages;  // that sequences hold
  uint64_t free_pages;  // that it could still take, if no other group took any
};

struct Description {
  std::string version;
  std::string backend;  // "cuda" or "cpu"
  std::string device;
  CacheConfig cache;  // with both `pages` and `bytes` filled in
  uint32_t free_pages;
  Limits limits;
  bool batch_invariant;
  uint32_t blocks;  // thread blocks, or CPU threads
  std::vector<GroupInfo> groups;
};

// Of the prefix cache and the host tier. Pages are those of one layer group each.
struct StorageStatistics {
  // Since the engine started.
  uint64_t sought_tokens = 0;   // that `adopt` had keys for
  uint64_t adopted_tokens = 0;  // those of them that it found
  uint64_t spilled_pages = 0;   // published ones, evicted to the host tier
  uint64_t dropped_pages = 0;   // published ones, evicted altogether
  uint64_t bytes_to_host = 0;
  uint64_t bytes_from_host = 0;

  // Now.
  uint64_t published_pages = 0;
  uint64_t used_bytes = 0;    // of the pool, that sequences hold
  uint64_t cached_bytes = 0;  // of the pool, that only the prefix cache holds
  uint64_t host_used_bytes = 0;
  uint64_t host_cached_bytes = 0;
};

struct Statistics {
  // Since the engine started.
  uint64_t steps = 0;
  uint64_t merged_steps = 0;  // those that shared a command with another
  uint64_t tokens = 0;
  uint64_t kv_bytes_read = 0;  // to attend; a shared prefix counts once
  uint64_t commands = 0;
  uint64_t plans = 0;     // built, as against reused
  uint64_t launches = 0;  // of the kernel: one, and one more after each time it parked
  uint64_t parks = 0;
  // Looking ahead, as of when the GPU was last idle. The second over the first is the hit rate.
  uint64_t guessed_tiles = 0;
  uint64_t used_tiles = 0;
  // In a packed cache: the keys and values appended, or their halves at a head dim of 256, and those that were wide.
  uint64_t packed_vectors = 0;
  uint64_t wide_vectors = 0;

  // Now.
  uint64_t ring_depth = 0;  // commands in flight
  uint64_t names = 0;
  uint64_t sequences = 0;
  uint64_t table_entries = 0;

  StorageStatistics storage;
};

}  // namespace attnd
