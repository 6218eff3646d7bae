// gRPC's standard services: health and reflection. Its own take any number of calls, and requests of any size.
#pragma once

#include <atomic>

#include "attnd/server/net/access.h"
#include "attnd/server/rpc/call.h"

namespace attnd::server {

// It answers for the daemon as a whole, by an empty name or the contract's.
class Health {
 public:
  explicit Health(const Access& access) : access_(access) {}

  void check(Call& call) const;
  void watch(Call& call) const;
  // Also ends the watches, once they are told.
  void stop_serving() { is_serving_ = false; }

 private:
  bool asks_of_daemon(Call& call) const;

  const Access& access_;
  std::atomic<bool> is_serving_ = true;
};

// Gives the contract.
void serve_reflection(Call& call);

}  // namespace attnd::server
