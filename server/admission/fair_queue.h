// Which call goes to the engine next.
//
// The engine runs steps in the order that it accepts them, and cannot take one back. So it is given only enough to keep
// it busy. The rest wait here, where a short step can pass long ones and an abandoned one can be dropped.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "attnd/runtime/engine.h"

namespace attnd::server {

class FairQueue {
 public:
  // Steps wait while the engine has this much to do.
  static constexpr std::chrono::milliseconds kHorizon{2};

  explicit FairQueue(Engine& engine) : engine_(engine) {}

  // Calls `begin` when it is this call's turn. That returns the Pending::number of its work, unless it is over already.
  // Before it waits, and now and then until it is over, it calls `on_wait`, which may throw.
  void take(Handle handle, std::chrono::nanoseconds cost, const std::function<void()>& on_wait,
            const std::function<std::optional<uint64_t>()>& begin);

  size_t waiting() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Waiter {
    Handle handle;
    std::condition_variable woken;
  };

  bool has_room();
  void wait(Lock& lock, Handle handle, std::chrono::nanoseconds cost, const std::function<void()>& on_wait);
  void wake_first();

  Engine& engine_;

  mutable std::mutex mutex_;
  std::map<uint64_t, std::chrono::nanoseconds> running_;  // costs, by Pending::number
  std::chrono::nanoseconds backlog_{};                    // of those, and of the steps that are being submitted

  // Fair queueing. The clock is how much of the backend a name would have had by now, if all that wait shared it
  // evenly. Steps go in the order in which they would then finish.
  std::chrono::nanoseconds clock_{};
  std::multimap<std::chrono::nanoseconds, Waiter*> waiters_;
};

}  // namespace attnd::server
