#include "attnd/server/net/socket_reads.h"

#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

namespace attnd::server {
namespace {

// Hundreds of readers can crowd out the thread that takes the counts. Past this in one round, each read waits for it.
constexpr uint64_t kRoundBytes = 128 << 20;
constexpr uint64_t kLightBytes = 64 << 10;  // but not on a connection that has no more than this, such as pings
constexpr std::chrono::milliseconds kLookInterval(5);
constexpr int kMostLooks = 400;  // a reader holds one of gRPC's locks, which that thread may come to need

struct Counted {
  std::atomic<ino_t> inode;  // 0 if the descriptor has never been a SocketReads'
  std::atomic<uint64_t> bytes;
};

std::array<Counted, 1 << 17> counted;  // by descriptor
std::atomic<uint64_t> round_bytes;
thread_local bool ends_rounds = false;  // gRPC may read on any thread that calls it

bool is_counted(size_t descriptor) { return descriptor < counted.size() && counted[descriptor].inode != 0; }

void wait_for_round(int socket) {
  int unread = 0;
  ioctl(socket, FIONREAD, &unread);
  if (counted[socket].bytes + unread <= kLightBytes) return;
  for (int looks = 0; round_bytes > kRoundBytes && !ends_rounds && looks < kMostLooks; ++looks) {
    std::this_thread::sleep_for(kLookInterval);
  }
}

bool is_unix(int socket) {
  int domain = 0;
  socklen_t size = sizeof domain;
  return getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_UNIX;
}

Peer unix_peer_of(int socket) { return std::to_string(inode_of(socket)); }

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

ino_t inode_of(int descriptor) {
  struct stat status {};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

SocketReads::SocketReads(int socket)
    : socket_(socket), peer_(is_unix(socket) ? unix_peer_of(socket) : tcp_peer_of(socket)) {
  counted.at(socket).inode = inode_of(socket);
  take();
}

uint64_t SocketReads::take() { return counted[socket_].bytes.exchange(0); }

void SocketReads::end_round() {
  ends_rounds = true;
  round_bytes = 0;
}

}  // namespace attnd::server

extern "C" ssize_t recvmsg(int fd, msghdr* message, int flags) {
  using namespace attnd::server;
  if (round_bytes > kRoundBytes && is_counted(fd)) wait_for_round(fd);
  const ssize_t bytes = syscall(SYS_recvmsg, fd, message, flags);
  if (bytes > 0 && is_counted(fd)) {
    counted[fd].bytes += bytes;
    round_bytes += bytes;
  }
  return bytes;
}

// A Unix socket's clients have no names, so their calls could not be told apart. gRPC's one way to name a connection,
// AddInsecureChannelFromFd, rules out TLS.
extern "C" int getpeername(int fd, sockaddr* addr, socklen_t* len) noexcept {
  using namespace attnd::server;
  if (!is_counted(fd) || counted[fd].inode != inode_of(fd) || !is_unix(fd)) {
    return static_cast<int>(syscall(SYS_getpeername, fd, addr, len));
  }
  sockaddr_un named{.sun_family = AF_UNIX};
  unix_peer_of(fd).copy(named.sun_path, sizeof named.sun_path - 1);
  std::memcpy(addr, &named, std::min<size_t>(std::exchange(*len, sizeof named), sizeof named));
  return 0;
}
