#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <memory>

namespace attnd {

// Tells its owner that it is a copy that fork() has made. Such a copy has none of its threads, and shares its sockets
// and its mapped memory with the parent. So it must refuse every call, and leave everything as it is when destroyed.
class ForkGuard {
 public:
  bool is_inherited() const { return made_at_ != forks(); }

 private:
  // Between the first process and this one. Unlike getpid, it costs no system call.
  static uint32_t forks() {
    static std::atomic<uint32_t> count = 0;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count.load(std::memory_order_relaxed);
  }

  uint32_t made_at_ = forks();
};

// Like std::make_shared, but the child of a fork() never destroys its copy.
template <typename T, typename... Args>
std::shared_ptr<T> make_unforkable(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [guard = ForkGuard()](T* made) {
            if (!guard.is_inherited()) delete made;
          }};
}

}  // namespace attnd
