// The daemon, through the client library.
#pragma once

#include <memory>
#include <string>

#include "attnd/bench/daemon.h"
#include "attnd/bench/timing.h"

namespace attnd::client {
class Session;
}

namespace attnd::bench {

// A daemon that holds a workload's histories.
class OverGrpc {
 public:
  OverGrpc(const Workload& workload, const std::string& backend);
  ~OverGrpc();

  // Steps as messages on one stream, or as unary calls, which allow only a depth of 1.
  std::unique_ptr<Lane> lane(bool streaming);
  const Daemon& daemon() const { return daemon_; }

 private:
  const Workload& workload_;
  Daemon daemon_;
  std::unique_ptr<client::Session> session_;
};

}  // namespace attnd::bench
