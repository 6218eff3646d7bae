// The --listen address, checked and claimed before the cache is allocated.
#pragma once

#include <unistd.h>

#include <string>
#include <utility>

namespace attnd::server {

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

 private:
  int fd_;
};

// gRPC does not say why it cannot listen, and it deletes whatever socket lies at a Unix path, even a live one.
// So this tries the address first, and holds a lock on PATH.lock for as long as it lives.
class Address {
 public:
  // HOST:PORT or unix:PATH. Throws std::runtime_error with the cause if it cannot be had.
  explicit Address(std::string text);
  Address(const Address&) = delete;
  Address& operator=(const Address&) = delete;
  ~Address();

  const std::string& text() const { return text_; }
  // With the port that gRPC bound in place of the one given, which may have been 0.
  std::string bound_to(int port) const;

 private:
  std::string text_;
  std::string lock_path_;  // empty for TCP
  FileDescriptor lock_;
};

}  // namespace attnd::server
