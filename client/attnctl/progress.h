// A line on stderr: rewritten in place on a terminal, and otherwise added once a second.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <string>

namespace attnd::attnctl {

class ProgressLine {
 public:
  ~ProgressLine() {
    if (terminal_) fmt::print(stderr, "\r\33[K");
  }

  void show(const std::string& text, bool is_last = false) {
    if (terminal_) {
      fmt::print(stderr, "\r\33[K{}", text);
    } else if (is_last || Clock::now() >= next_) {
      fmt::print(stderr, "{}\n", text);
      next_ = Clock::now() + std::chrono::seconds(1);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point next_;
};

}  // namespace attnd::attnctl
