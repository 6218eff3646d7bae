// The threads that consume the ring. Each plays one thread block of the CUDA kernel.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "attnd/kernels/backend.h"
#include "attnd/kernels/cpu/attention/tile.h"
#include "attnd/kernels/cpu/doorbell.h"
#include "attnd/kernels/cpu/host.h"

namespace attnd::cpu {

class Workers {
 public:
  // The ring, the pool and the host's arena must outlive the workers.
  Workers(const BackendConfig& config, abi::Geometry geometry, abi::Ring& ring, std::byte* pool,
          const std::byte* host_arena);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  // Tells them that the ring has changed.
  void wake();
  void await(uint64_t number, std::chrono::nanoseconds limit);
  // An abort fails the commands at once, but a worker still finishes its item, in the tensors of a failed step.
  void join_if_aborted();

 private:
  void stop();
  bool aborted() const;

  void work(uint32_t block);
  std::optional<abi::Command> take(uint64_t number);
  void upload(const abi::Command& command, uint32_t block);
  void run_plan(const abi::Command& command, uint64_t number, uint32_t block);
  void run_item(const Task& task, uint64_t number, Workspace& work);

  const std::vector<abi::PoolLayout> layouts_;  // by layer group
  const size_t partial_floats_;                 // the most of any
  const abi::Geometry geometry_;
  const uint64_t first_command_;
  abi::Ring& ring_;
  std::byte* const pool_;
  const std::byte* const host_arena_;

  Mapping arena_;       // the device's copy
  Mapping partials_;    // [ring slot][partial result]
  Mapping flags_;       // likewise
  Mapping workspaces_;  // [block]

  uint64_t taken_;  // one more than the last command that any block has begun; under `published_`'s lock
  std::array<std::atomic<uint32_t>, abi::kCommandSlots> arrivals_{};
  Doorbell published_;
  Doorbell flagged_;
  Doorbell acknowledged_;
  std::vector<std::thread> threads_;
  std::once_flag joined_;
};

}  // namespace attnd::cpu
