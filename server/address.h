// An address to listen on, checked and claimed before the cache is allocated.
#pragma once

#include <string>

#include "attnd/proto/lane/posix.h"

namespace attnd::server {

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
  lane::FileDescriptor lock_;
};

}  // namespace attnd::server
