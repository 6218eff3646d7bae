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

  // Answers those of its earlier steps that each finish within `patience`, if no other thread does so.
  virtual void catch_up(std::chrono::nanoseconds /*patience*/) {}

  // Its request's bytes have been parsed or refused.
  virtual void on_parsed() {}

  // It has earlier steps, whose memory will be free once they are answered.
  std::atomic<bool> is_owed_replies = false;

 protected:
  ~Caller() = default;
};

}  // namespace attnd::server
