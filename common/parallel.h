#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace attnd {

// Calls `work(0)` to `work(count - 1)` on that many threads. None outlives the call.
template <typename Work>
void parallel_for(size_t count, Work work, size_t threads = std::thread::hardware_concurrency()) {
  std::atomic<size_t> next = 0;
  const auto take = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < std::min(count, threads)) helpers.emplace_back(take);
  take();
}

}  // namespace attnd
