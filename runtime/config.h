// What an engine is started with, and what it says of itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "attnd/kernels/abi/dtype.h"

namespace attnd {

enum class BackendChoice : uint8_t { kAuto, kCuda, kCpu };

struct CacheConfig {
  uint32_t layers = 1;
  uint32_t kv_heads = 8;
  uint32_t head_dim = 128;  // a multiple of 4, up to 256
  DType dtype = DType::kBF16;
  uint32_t page_size = 16;  // a power of two, up to 256
  // The pool's size, in pages or else in bytes. With neither: 90% of the GPU's free memory, or 1 GiB on the CPU.
  uint32_t pages = 0;
  uint64_t bytes = 0;
  uint32_t scheduler_pages = 0;  // of those, the ones that the engine never allocates
  // Keeps every bit in 12.25 a value. It needs bf16, a head dim of 64, 128 or 256, and pages of 8 tokens or more.
  bool packed = false;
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

struct Description {
  std::string version;
  std::string backend;  // "cuda" or "cpu"
  std::string device;
  CacheConfig cache;  // with both `pages` and `bytes` filled in
  uint32_t free_pages;
  Limits limits;
  bool batch_invariant;
  uint32_t blocks;  // thread blocks, or CPU threads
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
};

}  // namespace attnd
