// How the client waits: in slices, between which the caller may give up.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

namespace attnd::client {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kSlice(20);

// A limit of any size gives a time that does not overflow the clock.
inline Clock::time_point time_after(auto limit) {
  constexpr std::chrono::years kLongest(100);
  return Clock::now() + (limit < kLongest ? std::chrono::duration_cast<Clock::duration>(limit) : kLongest);
}

// While one lives, this thread's waits call `check` after each slice, with no lock held. It may call the client, and it
// may throw, which ends the wait.
class Interruptible {
 public:
  explicit Interruptible(std::function<void()> check)
      : check_(std::move(check)), outer_(std::exchange(current, this)) {}
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible() { current = outer_; }

  // Calls `wait_until` with the end of one slice after another, until it returns true or the deadline has passed.
  static bool wait(Clock::time_point deadline, auto wait_until) {
    while (!wait_until(std::min(deadline, Clock::now() + kSlice))) {
      if (Clock::now() >= deadline) return false;
      check();
    }
    return true;
  }

  static void check() {
    if (current != nullptr) current->check_();
  }

 private:
  static inline thread_local Interruptible* current = nullptr;

  std::function<void()> check_;
  Interruptible* outer_;
};

}  // namespace attnd::client
