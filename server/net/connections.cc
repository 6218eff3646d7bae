#include "attnd/server/net/connections.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <utility>

#include "attnd/server/base/every.h"

namespace attnd::server {
namespace {

constexpr std::chrono::milliseconds kMeterInterval(10);
constexpr std::chrono::milliseconds kWatchInterval(500);
constexpr int kLastChanceMilliseconds = 100;

bool has_room(const lane::FileDescriptor& socket) {
  pollfd watched{socket.get(), POLLOUT};
  return poll(&watched, 1, 0) != 0;
}

}  // namespace

Connections::Connections(Cap most, std::chrono::milliseconds peer_timeout, UploadLimit& uploads, Metrics& metrics)
    : most_(std::move(most)),
      peer_timeout_(peer_timeout),
      metrics_(metrics),
      meter_(every(kMeterInterval,
                   [this, &uploads] {
                     uploads.account(take_received());
                     SocketReads::end_round();
                   })),
      watcher_(every(kWatchInterval, [this] { close_if_still_full(find_stuck()); })) {
  metrics.add_gauge("attnd_connections", "gRPC connections.", [this] {
    const std::scoped_lock lock(mutex_);
    return count_open();
  });
}

bool Connections::add(const lane::FileDescriptor& socket) {
  const std::scoped_lock lock(mutex_);
  if (connections_.size() >= most_.value && count_open() >= most_.value) {
    if (!std::exchange(has_warned_, true)) {
      spdlog::warn("closing new connections: {} are open, which is {}", most_.value, most_.cause);
    }
    metrics_.count(Drop::kConnectionOverLimit);
    return false;
  }
  connections_.insert_or_assign(socket.get(), Connection{inode_of(socket.get()), SocketReads(socket.get())});
  return true;
}

size_t Connections::count_open() {
  std::erase_if(connections_, [](const auto& entry) { return inode_of(entry.first) != entry.second.inode; });
  return connections_.size();
}

Received Connections::take_received() {
  const std::scoped_lock lock(mutex_);
  Received received;
  for (auto& [descriptor, connection] : connections_) {
    if (const uint64_t bytes = connection.reads.take()) received[connection.reads.peer()] += bytes;
  }
  return received;
}

// Keepalive misses a peer that has stopped with the socket full: gRPC's ping waits behind the write, and so does the
// end of every call, with its memory.
std::vector<lane::FileDescriptor> Connections::find_stuck() {
  const std::scoped_lock lock(mutex_);
  count_open();
  std::vector<lane::FileDescriptor> suspects;
  for (auto& [descriptor, connection] : connections_) {
    lane::FileDescriptor socket(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));  // which gRPC cannot close under us
    if (seems_stuck(socket, connection)) suspects.push_back(std::move(socket));
  }
  return suspects;
}

bool Connections::seems_stuck(const lane::FileDescriptor& socket, Connection& connection) const {
  int unsent_bytes = 0;
  const bool is_still = inode_of(socket.get()) == connection.inode && !has_room(socket) &&
                        (ioctl(socket.get(), SIOCOUTQ, &unsent_bytes),
                         std::exchange(connection.unsent_bytes, unsent_bytes) == unsent_bytes);
  connection.stuck_for = is_still ? connection.stuck_for + kWatchInterval : std::chrono::milliseconds(0);
  if (connection.stuck_for < peer_timeout_) return false;
  connection.stuck_for = {};
  return true;
}

// A socket that is refilled as fast as it drains looks the same at every glance, so these are watched for a while.
void Connections::close_if_still_full(const std::vector<lane::FileDescriptor>& sockets) {
  std::vector<pollfd> full;
  for (const lane::FileDescriptor& socket : sockets) full.push_back({socket.get(), POLLOUT});
  while (!full.empty() && poll(full.data(), full.size(), kLastChanceMilliseconds) != 0) {
    std::erase_if(full, [](const pollfd& socket) { return socket.revents != 0; });
  }
  for (const pollfd& socket : full) {
    shutdown(socket.fd, SHUT_RDWR);
    metrics_.count(Drop::kStuckConnection);
  }
}

}  // namespace attnd::server
