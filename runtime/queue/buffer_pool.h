// Hands out Buffers. Mapped ones are kept for reuse: pinning memory is slow, and unpinning it waits for the kernel.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "attnd/common/fork_guard.h"
#include "attnd/kernels/backend.h"
#include "attnd/runtime/buffer.h"

namespace attnd {

class BufferPool {
 public:
  explicit BufferPool(Backend& backend) : backend_(backend) {}
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  // The backend must have been told to leave.
  ~BufferPool() {
    unpin_unused();
    trim(0);
  }

  // Throws EngineError if there is too little memory.
  Buffer allocate(Memory memory, size_t bytes);
  Buffer pin(std::span<std::byte> pages, std::shared_ptr<void> owner);

  // Frees idle blocks, the largest first, until at most `idle_bytes` are left. The backend must be parked.
  void trim(size_t idle_bytes);
  // Unpins the pages whose Buffers are gone, and lets go of their owners. The backend must be parked.
  void unpin_unused();
  size_t bytes_to_unpin();
  size_t idle_bytes();

 private:
  friend class Buffer;

  struct Pinned {
    std::span<std::byte> pages;
    std::shared_ptr<void> owner;
  };

  void take_back(Memory memory, std::span<std::byte> bytes);

  const ForkGuard fork_guard_;
  Backend& backend_;
  std::mutex mutex_;
  std::map<size_t, std::vector<void*>, std::greater<>> idle_;  // by size
  size_t idle_bytes_ = 0;
  std::map<std::byte*, std::shared_ptr<void>> owners_;  // of the pinned pages in use
  std::vector<Pinned> to_unpin_;
};

}  // namespace attnd
