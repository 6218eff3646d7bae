// The daemon, through the client library.
#pragma once

#include <memory>
#include <string>

#include "attnd/bench/daemon/daemon.h"
#include "attnd/bench/kernel/timing.h"

namespace attnd::client {
class Session;
}

namespace attnd::bench {

enum class Way : uint8_t { kCall, kStream, kLane, kLaneInPlace, kSession, kSessionLane, kManyClients };

// A daemon that holds a workload's histories, or one that only echoes.
class OverDaemon {
 public:
  OverDaemon(const Workload& workload, const std::string& backend);
  explicit OverDaemon(const Workload& workload);  // the echo
  ~OverDaemon();

  // Unary calls, a session and a lane in place allow only a depth of 1.
  std::unique_ptr<Route> route(Way way);
  const Daemon& daemon() const { return daemon_; }

 private:
  const Workload& workload_;
  bool echoes_ = false;
  Daemon daemon_;
  std::unique_ptr<client::Session> session_;
};

}  // namespace attnd::bench
