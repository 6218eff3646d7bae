#include "attnd/server/inflow.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <charconv>
#include <climits>
#include <utility>

namespace attnd::server {
namespace {

// A Unix socket keeps no count. But its peek offset falls by each byte that is read, and gRPC never peeks.
constexpr int kFullOffset = INT_MAX;

void refill_offset(int socket) { setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &kFullOffset, sizeof kFullOffset); }

template <typename Value>
Value option_of(int socket, int level, int name, Value value) {
  socklen_t size = sizeof value;
  getsockopt(socket, level, name, &value, &size);
  return value;
}

}  // namespace

Port port_in(std::string_view peer) {
  uint16_t port = 0;
  if (peer.starts_with("ipv")) std::from_chars(peer.data() + peer.rfind(':') + 1, peer.data() + peer.size(), port);
  return Port{port};
}

Inflow::Inflow(int socket) : socket_(socket) {
  sockaddr_in6 peer{};  // IPv4 has its port in the same place
  socklen_t size = sizeof peer;
  getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size);
  if (peer.sin6_family == AF_UNIX) {
    refill_offset(socket);
  } else {
    port_ = Port{ntohs(peer.sin6_port)};
  }
}

// gRPC may have closed the socket, and its descriptor may be another's by now.
uint64_t Inflow::take() {
  if (port_ != Port{}) {
    const uint64_t all = option_of(socket_, IPPROTO_TCP, TCP_INFO, tcp_info{}).tcpi_bytes_received;
    return all > taken_ ? all - std::exchange(taken_, all) : 0;
  }
  const int offset = option_of(socket_, SOL_SOCKET, SO_PEEK_OFF, -1);
  if (offset < 0 || offset == kFullOffset) return 0;
  refill_offset(socket_);
  return kFullOffset - offset;
}

}  // namespace attnd::server
