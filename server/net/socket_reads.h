// What gRPC has read from a socket, and which calls belong to it.
//
// gRPC tells neither, so this takes the place of libc's recvmsg and getpeername. The kernel's own count, TCP_INFO,
// waits for the socket's lock, which in a flood takes seconds.
#pragma once

#include <sys/types.h>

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

// 0 if it is not an open socket.
ino_t inode_of(int descriptor);

class SocketReads {
 public:
  // Before gRPC has the socket. Throws std::out_of_range for a descriptor far beyond --max-connections.
  explicit SocketReads(int socket);

  const Peer& peer() const { return peer_; }
  // The bytes since the last time.
  uint64_t take();
  // Once all have been taken and acted on. Reads wait while that is overdue.
  static void end_round();

 private:
  int socket_;
  Peer peer_;
};

}  // namespace attnd::server
