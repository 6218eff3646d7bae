// How much load the daemon takes on: what its flags allow, or less where the host's limits would not bear that.
#pragma once

#include <cstdint>
#include <string>

#include "attnd/server/config/flags.h"

namespace attnd::server {

// A request up to this much over the limit is still received, so that it gets the contract's refusal.
constexpr uint64_t kOversizeAllowance = 64U << 20;
// Beyond --max-calls: for health and refusals.
constexpr uint64_t kSpareCalls = 384;
// Idle gRPC threads to keep. With the default of 2, concurrent clients make it start a thread for most calls.
constexpr int kIdleThreads = 64;

struct Cap {
  uint64_t value;
  std::string cause;  // for a message: the flag, or what the host's limit leaves of it
};

struct Capacity {
  Cap connections;
  Cap calls;
  Cap lanes;
  Cap arriving_bytes;
  Cap queued_bytes;
  uint64_t spare_threads;  // gRPC's, beyond one for each call
  uint64_t grpc_bytes;     // its own limit
};

// Once the engine has taken its share. It logs each flag that it lowers. Throws std::runtime_error if a limit leaves no
// room to serve.
Capacity capacity_for(const Flags& flags);

}  // namespace attnd::server
