#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace attnd::server {

// Calls `work` after each interval, for as long as the thread is kept.
std::jthread every(std::chrono::milliseconds interval, auto work) {
  return std::jthread([interval, work](const std::stop_token& stop) mutable {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) work();
  });
}

}  // namespace attnd::server
