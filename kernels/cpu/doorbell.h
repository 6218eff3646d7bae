// Lets threads sleep until a condition on atomic words holds.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace attnd::cpu {

class Doorbell {
 public:
  // Call after changing what a condition reads.
  void ring() {
    // A waiter holds the lock from its last look until it sleeps, so it either sees the change or hears the bell.
    { const std::lock_guard lock(mutex_); }
    bell_.notify_all();
  }

  void wait(auto condition) {
    std::unique_lock lock(mutex_);
    bell_.wait(lock, condition);
  }

  void wait_for(std::chrono::nanoseconds limit, auto condition) {
    std::unique_lock lock(mutex_);
    bell_.wait_for(lock, limit, condition);
  }

 private:
  std::mutex mutex_;
  std::condition_variable bell_;
};

}  // namespace attnd::cpu
