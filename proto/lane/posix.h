// Descriptors and mappings that close themselves, and the hand-over of a lane. Failures throw std::system_error.
#pragma once

#include <sys/un.h>
#include <unistd.h>

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "attnd/proto/lane/layout.h"

namespace attnd::lane {

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) close(fd_);
  }
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

// Throws errno, as the failure of `action`.
void require(bool succeeded, const std::string& action);

sockaddr_un unix_address(const std::string& path);

// A lane's memory, as either end sees it.
class Mapping {
 public:
  Mapping(const FileDescriptor& memory, uint64_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }
  Header& header() const { return *reinterpret_cast<Header*>(bytes_.data()); }
  std::span<std::byte> space() const { return bytes_.subspan(sizeof(Header)); }

 private:
  std::span<std::byte> bytes_;
};

// It never blocks. `memory` may be empty.
void send_welcome(const FileDescriptor& socket, uint64_t bytes, const FileDescriptor& memory);
// Returns the memory and its size, which is 0 if every lane is taken.
std::pair<FileDescriptor, uint64_t> receive_welcome(const FileDescriptor& socket);

}  // namespace attnd::lane
