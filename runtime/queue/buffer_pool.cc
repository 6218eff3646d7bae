#include "attnd/runtime/queue/buffer_pool.h"

#include <algorithm>
#include <bit>

#include "attnd/runtime/result.h"

namespace attnd {
namespace {

constexpr size_t kMostBytesToUnpin = 1 << 30;

size_t block_size(size_t bytes) { return std::bit_ceil(std::clamp(bytes, size_t{1} << 16, size_t{1} << 62)); }

void check_fits(size_t bytes, const Buffer& buffer) {
  if (bytes > buffer.bytes().size()) throw std::out_of_range("a copy is larger than its attnd::Buffer");
}

}  // namespace

Buffer BufferPool::allocate(Memory memory, size_t bytes) {
  Buffer buffer;
  buffer.memory_ = memory == Memory::kDevice ? memory : Memory::kMapped;
  if (bytes == 0) return buffer;

  void* data = nullptr;
  if (memory != Memory::kDevice) {
    const std::scoped_lock lock(mutex_);
    if (auto& blocks = idle_[block_size(bytes)]; !blocks.empty()) {
      data = blocks.back();
      blocks.pop_back();
      idle_bytes_ -= block_size(bytes);
    }
  }
  try {
    if (!data) data = backend_.allocate(buffer.memory_, memory == Memory::kDevice ? bytes : block_size(bytes));
  } catch (const std::exception& error) {
    throw EngineError(error.what());
  }
  buffer.pool_ = this;
  buffer.bytes_ = {static_cast<std::byte*>(data), bytes};
  return buffer;
}

Buffer BufferPool::pin(std::span<std::byte> pages, std::shared_ptr<void> owner) {
  if (bytes_to_unpin() > kMostBytesToUnpin) throw EngineError("cannot pin more until over 1 GiB has been unpinned");
  try {
    backend_.pin(pages);
  } catch (const std::exception& error) {
    throw EngineError(error.what());
  }
  const std::scoped_lock lock(mutex_);
  owners_[pages.data()] = std::move(owner);
  Buffer buffer;
  buffer.pool_ = this;
  buffer.bytes_ = pages;
  return buffer;
}

void BufferPool::unpin_unused() {
  std::unique_lock lock(mutex_);
  const std::vector<Pinned> unused = std::exchange(to_unpin_, {});
  lock.unlock();
  for (const Pinned& pinned : unused) backend_.unpin(pinned.pages);
}

size_t BufferPool::bytes_to_unpin() {
  const std::scoped_lock lock(mutex_);
  size_t bytes = 0;
  for (const Pinned& pinned : to_unpin_) bytes += pinned.pages.size();
  return bytes;
}

size_t BufferPool::idle_bytes() {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

void BufferPool::take_back(Memory memory, std::span<std::byte> bytes) {
  if (memory == Memory::kDevice) return backend_.free(memory, bytes.data());
  const std::scoped_lock lock(mutex_);
  if (auto owner = owners_.extract(bytes.data())) return to_unpin_.push_back({bytes, std::move(owner.mapped())});
  idle_[block_size(bytes.size())].push_back(bytes.data());
  idle_bytes_ += block_size(bytes.size());
}

void BufferPool::trim(size_t idle_bytes) {
  std::vector<void*> surplus;
  std::unique_lock lock(mutex_);
  for (auto& [size, blocks] : idle_) {
    for (; idle_bytes_ > idle_bytes && !blocks.empty(); blocks.pop_back()) {
      surplus.push_back(blocks.back());
      idle_bytes_ -= size;
    }
  }
  lock.unlock();
  for (void* block : surplus) backend_.free(Memory::kMapped, block);
}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(memory_, other.memory_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Buffer::~Buffer() {
  if (pool_ && !pool_->fork_guard_.is_inherited()) pool_->take_back(memory_, bytes_);
}

void Buffer::write(std::span<const std::byte> from) {
  check_fits(from.size(), *this);
  if (!from.empty()) pool_->backend_.copy(bytes_.data(), from.data(), from.size());
}

void Buffer::read(std::span<std::byte> to) const {
  check_fits(to.size(), *this);
  if (!to.empty()) pool_->backend_.copy(to.data(), bytes_.data(), to.size());
}

}  // namespace attnd
