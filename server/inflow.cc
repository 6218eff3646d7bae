#include "attnd/server/inflow.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <utility>

namespace attnd::server {
namespace {

// A Unix socket keeps no count. But its peek offset falls by each byte that is read, and gRPC never peeks.
constexpr int kFullOffset = INT_MAX;

template <typename Value>
Value option_of(int socket, int level, int name, Value value) {
  socklen_t size = sizeof value;
  getsockopt(socket, level, name, &value, &size);
  return value;
}

void refill_offset(int socket) { setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &kFullOffset, sizeof kFullOffset); }

// Negative for any socket but the Unix socket of an Inflow.
int offset_of(int socket) { return option_of(socket, SOL_SOCKET, SO_PEEK_OFF, -1); }

Peer unix_peer_of(int socket) {
  struct stat status {};
  fstat(socket, &status);
  return std::to_string(status.st_ino);
}

Peer tcp_peer_of(int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  getpeername(socket, address, &size);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return peer_in(std::string("ip:") + host.data() + ":" + port.data());
}

}  // namespace

// An IPv6 host loses its brackets and its zone, and one that stands for an IPv4 host becomes that.
Peer peer_in(std::string_view uri) {
  uri.remove_prefix(uri.find(':') + 1);
  const size_t colon = std::min(uri.rfind(':'), uri.size());
  std::string_view host = uri.substr(0, colon);
  for (const std::string_view prefix : {"%5B", "[", "::ffff:"}) {
    if (host.starts_with(prefix)) host.remove_prefix(prefix.size());
  }
  return Peer(host.substr(0, host.find_first_of("%]"))).append(uri.substr(colon));
}

Inflow::Inflow(int socket)
    : socket_(socket),
      is_unix_(option_of(socket, SOL_SOCKET, SO_DOMAIN, 0) == AF_UNIX),
      peer_(is_unix_ ? unix_peer_of(socket) : tcp_peer_of(socket)) {
  if (is_unix_) refill_offset(socket);
}

// gRPC may have closed the socket, and its descriptor may be another's by now.
uint64_t Inflow::take() {
  const auto new_of = [&](uint64_t all) { return all > taken_ ? all - std::exchange(taken_, all) : 0; };
  if (!is_unix_) return new_of(option_of(socket_, IPPROTO_TCP, TCP_INFO, tcp_info{}).tcpi_bytes_received);
  const int offset = offset_of(socket_);
  if (offset < 0) return 0;
  const uint64_t bytes = new_of(kFullOffset - offset);
  if (offset < kFullOffset / 2) {  // seldom, because what is read between the two calls is not counted
    refill_offset(socket_);
    taken_ = 0;
  }
  return bytes;
}

}  // namespace attnd::server

// This takes the place of libc's, which is how gRPC names a call's peer. A Unix socket's clients have no names, so
// their calls could not be told apart. gRPC's one way to name a connection, AddInsecureChannelFromFd, rules out TLS.
extern "C" int getpeername(int fd, sockaddr* addr, socklen_t* len) noexcept {
  using namespace attnd::server;
  if (offset_of(fd) < 0) return static_cast<int>(syscall(SYS_getpeername, fd, addr, len));
  sockaddr_un named{.sun_family = AF_UNIX};
  unix_peer_of(fd).copy(named.sun_path, sizeof named.sun_path - 1);
  std::memcpy(addr, &named, std::min<size_t>(std::exchange(*len, sizeof named), sizeof named));
  return 0;
}
