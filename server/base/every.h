#pragma once

#include <chrono>
#include <thread>

#include "attnd/common/sleep.h"

namespace attnd::server {

// Calls `work` after each interval, for as long as the thread is kept.
std::jthread every(std::chrono::milliseconds interval, auto work) {
  return std::jthread([interval, work](const std::stop_token& stop) mutable {
    while (sleep_unless_stopped(stop, interval)) work();
  });
}

}  // namespace attnd::server
