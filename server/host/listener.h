// An address that this process listens on. It is claimed before the cache is allocated.
#pragma once

#include <sys/types.h>

#include <functional>
#include <semaphore>
#include <string>
#include <thread>
#include <vector>

#include "attnd/proto/lane/posix.h"

namespace attnd::server {

// gRPC's own listener does not say why it cannot bind, deletes whatever socket lies at a Unix path, and in 1.51 takes
// connections without limit, and none again once it has run out of descriptors.
class Listener {
 public:
  // HOST:PORT, or unix:PATH with the socket's permissions. Throws std::runtime_error with the cause.
  explicit Listener(const std::string& address, mode_t mode = 0600);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // With the port that was bound in place of the one given, which may have been 0.
  const std::string& address() const { return address_; }
  bool is_reachable_from_other_hosts() const { return is_reachable_; }

  // The thread hands each connection to `serve`. When it is stopped, it closes the sockets.
  [[nodiscard]] std::jthread accept_all(std::function<void(lane::FileDescriptor)> serve);
  // Between these two, connections wait in the backlog. The first comes before `accept_all`.
  void hold() { gate_.acquire(); }
  void let_in() { gate_.release(); }

 private:
  void listen_on_tcp();
  void listen_on_unix(const std::string& path, mode_t mode);
  void accept_until(const std::stop_token& stop, const std::function<void(lane::FileDescriptor)>& serve);

  std::string address_;
  bool is_reachable_ = false;
  std::vector<lane::FileDescriptor> sockets_;
  std::string path_;           // empty for TCP
  lane::FileDescriptor lock_;  // on PATH.lock
  std::counting_semaphore<> gate_{1};
};

}  // namespace attnd::server
