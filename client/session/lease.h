// Keeps a name open for as long as its client lives, whether that is idle or deep in one long call.
#pragma once

#include <mutex>
#include <thread>

#include "attnd/client/channel/connection.h"

namespace attnd::client {

class Lease {
 public:
  Lease(std::shared_ptr<Connection> connection, uint64_t handle)
      : connection_(std::move(connection)), handle_(handle) {}

  // The lease has just been set to this length. At 0 nothing is renewed.
  void renew(std::chrono::seconds length);

 private:
  void keep(const std::stop_token& stop, std::chrono::milliseconds length);

  const std::shared_ptr<Connection> connection_;
  const uint64_t handle_;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace attnd::client
