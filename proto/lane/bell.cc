#include "attnd/proto/lane/bell.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <thread>

namespace attnd::lane {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A layer of a model takes less than the second of these. After the first, other threads get the core if they want it.
constexpr auto kSpin = 50us;
constexpr auto kYield = 1ms;

static uint32_t own_core() { return sched_getcpu() + 1; }

// Both ends store and then load, in sequential consistency, so that at least one sees the other's store.
void Bell::ring(uint64_t new_count, int socket) {
  ringer_core.store(own_core(), std::memory_order_relaxed);
  count = new_count;
  if (listener_sleeps != 0) send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);  // a full socket wakes it just as well
}

Heard Bell::listen(uint64_t seen, int socket, std::chrono::nanoseconds limit) {
  for (const auto start = Clock::now(); count == seen;) {
    const auto waited = Clock::now() - start;
    if (waited >= limit) return Heard::kNothing;
    if (waited < kYield) {
      // Linux often wakes a thread on its waker's core, and may leave it there. Spinning then only keeps the other out.
      if (waited > kSpin || ringer_core.load(std::memory_order_relaxed) == own_core()) std::this_thread::yield();
      continue;
    }
    const int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit - waited).count();
    pollfd event{.fd = socket, .events = POLLIN};
    listener_sleeps = 1;
    if (count == seen) poll(&event, 1, std::min<int64_t>(milliseconds, INT_MAX));
    listener_sleeps = 0;
    char wakes[256];
    if (event.revents != 0 && recv(socket, wakes, sizeof wakes, MSG_DONTWAIT) <= 0 && count == seen) {
      return Heard::kHangUp;
    }
  }
  return Heard::kRing;
}

}  // namespace attnd::lane
