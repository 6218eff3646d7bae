// What consumes the ring: the resident CUDA kernel, or CPU threads.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attnd/kernels/abi/pool.h"
#include "attnd/kernels/abi/ring.h"
#include "attnd/kernels/abi/timeline.h"
#include "attnd/kernels/memory.h"

namespace attnd {

struct BackendConfig {
  std::vector<abi::PoolLayout> layouts;  // by layer group
  uint64_t pool_bytes;
  uint64_t host_pool_bytes;
  uint32_t zeroed_pages;  // pages [0, zeroed_pages) of the one group start as zeros, in every layer
  bool poison;            // the other pages, and the partial results, start as NaN
  uint64_t first_command;
  uint32_t threads;                                    // CPU; 0 means one a core
  std::optional<std::chrono::nanoseconds> park_after;  // CUDA; none means never; 0 unless the groups' pages are alike
  bool keeps_timeline;                                 // CUDA
  int gpu;                                             // CUDA
};

struct ByteCopy {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
};

// Failures are thrown as std::runtime_error, with one line that names the cause. The destructor stops the consumer.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string device() const = 0;
  virtual abi::Geometry geometry(uint32_t layer_group) const = 0;
  virtual abi::Ring& ring() = 0;
  virtual std::byte* arena() = 0;      // the host's copy
  virtual std::byte* pool() = 0;       // in device memory
  virtual std::byte* host_pool() = 0;  // in mapped memory

  // One thread at a time makes these four calls.
  // Makes sure that the consumer is running. Called after each change to the ring, and again while commands are out.
  // The commands before `end` are published. The new ones run in `stream`, which `follow` gave, or in the backend's
  // own; the stream may change only when all earlier commands are complete. Returns the end of the commands that the
  // consumer has been launched for.
  virtual uint64_t wake(uint64_t end, std::optional<CudaStream> stream) = 0;
  // Whether the command still waits behind other work in its stream.
  virtual bool is_delayed(uint64_t number) = 0;
  // False while a resident consumer is on the device, where `free` would wait for it.
  virtual bool parked() = 0;
  // Why the consumer died, if it has.
  virtual std::optional<std::string> fault() = 0;

  // Any thread makes the rest.
  // Returns once the command is complete, or `wake` is due, or a millisecond or so has passed.
  virtual void await(uint64_t number) = 0;
  // The consumer stays on the device between commands.
  virtual bool is_resident() const = 0;
  // Why no step can follow the work in the stream, if none can.
  virtual std::optional<std::string> check_stream(CudaStream stream) = 0;
  // Orders a step after the work that is in the caller's stream. Returns the stream to launch it in, from any thread.
  // If the consumer joins no stream, it waits for that work instead.
  virtual std::optional<CudaStream> follow(CudaStream stream) = 0;
  // On the same thread, once the step is launched: orders the caller's later work after it.
  virtual void precede(CudaStream stream) = 0;
  // How many times the consumer has been started.
  virtual uint64_t launches() const = 0;
  // None unless the backend keeps one.
  virtual std::optional<abi::Timeline> timeline() = 0;

  // Memory aligned to 128 bytes. Freeing mapped memory waits until the consumer is parked.
  virtual void* allocate(Memory memory, size_t bytes) = 0;
  virtual void free(Memory memory, void* data) = 0;
  // Makes whole pages of the caller's into mapped memory, and back. The second waits as `free` does.
  virtual void pin(std::span<std::byte> pages) = 0;
  virtual void unpin(std::span<std::byte> pages) = 0;
  // Between any two kinds of memory; done when it returns.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // The same for many, in any order, between the pool and mapped memory. They hold up neither steps nor `copy`.
  virtual void copy_all(std::span<const ByteCopy> copies) = 0;
};

constexpr const char* kNoCudaBackend = "this build has no CUDA backend, as it was made without nvcc";

std::unique_ptr<Backend> make_cpu_backend(const BackendConfig& config);
std::unique_ptr<Backend> make_cuda_backend(const BackendConfig& config);

// Throws, saying why, if the CUDA backend cannot use that GPU.
uint64_t free_gpu_memory(int gpu);

}  // namespace attnd
