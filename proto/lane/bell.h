// A count that one process raises and another waits on. A busy pair makes no system call, and an idle one burns no
// core.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace attnd::lane {

enum class Heard : uint8_t { kRing, kNothing, kHangUp };

struct Bell {
  // Publishes what was written before it.
  void ring(uint64_t new_count, int socket);
  // Waits for the count to differ from `seen`: it spins for a while, and then sleeps on the socket.
  Heard listen(uint64_t seen, int socket, std::chrono::nanoseconds limit);

  alignas(128) std::atomic<uint64_t> count;
  std::atomic<uint32_t> ringer_core;  // plus one, where it last rang from
  alignas(128) std::atomic<uint32_t> listener_sleeps;
};

}  // namespace attnd::lane
