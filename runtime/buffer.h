#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "attnd/kernels/memory.h"

namespace attnd {

class BufferPool;

// Mapped or device memory from `Engine::allocate` or `pin`. It must not outlive its engine, nor be destroyed while a
// step uses it. Unlike cudaFree and cudaFreeHost, destroying one never waits for the resident kernel.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  Memory memory() const { return memory_; }
  // The host must not touch these bytes if they are device memory: use `write` and `read`.
  std::span<std::byte> bytes() const { return bytes_; }

  // Both start at the buffer's first byte, and are done when they return.
  void write(std::span<const std::byte> from);
  void read(std::span<std::byte> to) const;

 private:
  friend class BufferPool;

  BufferPool* pool_ = nullptr;
  Memory memory_ = Memory::kMapped;
  std::span<std::byte> bytes_;
};

}  // namespace attnd
