#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace attnd::bench {

// Calls `work(0)` to `work(count - 1)` on all cores. No thread outlives the call, so none can disturb a timing.
template <typename Work>
void parallel_for(size_t count, Work work) {
  std::atomic<size_t> next = 0;
  const auto take = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < std::min<size_t>(count, std::thread::hardware_concurrency())) helpers.emplace_back(take);
  take();
}

}  // namespace attnd::bench
