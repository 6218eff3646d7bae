// What has come in on a socket that gRPC reads, by the kernel's count.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>

namespace attnd::server {

// All that ties a call to its socket is the client's port. A Unix socket's clients have none, so they are all 0.
enum class Port : uint16_t {};
using Received = std::map<Port, uint64_t>;

// `peer` is a call's, as gRPC gives it.
Port port_in(std::string_view peer);

class Inflow {
 public:
  // Before anything reads from it.
  explicit Inflow(int socket);

  Port port() const { return port_; }
  // The bytes since the last time.
  uint64_t take();

 private:
  int socket_;
  Port port_{};
  uint64_t taken_ = 0;
};

}  // namespace attnd::server
