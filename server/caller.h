#pragma once

#include <atomic>
#include <chrono>

namespace attnd::server {

// How often a request that waits asks whether its caller is still there.
constexpr std::chrono::milliseconds kCallerCheckInterval(20);

// The far end of a call or a lane, as a request that has to wait sees it.
class Caller {
 public:
  // It has cancelled, run out of time or disconnected. This may cost a system call.
  virtual bool is_gone() = 0;

  // Another thread is answering its earlier steps, whose memory will then be free.
  std::atomic<bool> is_owed_replies = false;

 protected:
  ~Caller() = default;
};

}  // namespace attnd::server
