// What has come in on a socket that gRPC reads, by the kernel's count.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace attnd::server {

// All that ties a call to its socket is the peer's name: HOST:PORT, or for a Unix socket a name that is made up here.
using Peer = std::string;
using Received = std::map<Peer, uint64_t>;

// `uri` is a call's peer, as gRPC gives it.
Peer peer_in(std::string_view uri);

class Inflow {
 public:
  // Before gRPC has the socket.
  explicit Inflow(int socket);

  const Peer& peer() const { return peer_; }
  // The bytes since the last time.
  uint64_t take();

 private:
  int socket_;
  bool is_unix_;
  Peer peer_;
  uint64_t taken_ = 0;
};

}  // namespace attnd::server
