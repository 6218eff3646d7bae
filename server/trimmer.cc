#include "attnd/server/trimmer.h"

#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <fstream>

namespace attnd::server {
namespace {

constexpr uint64_t kGrowthBytes = 64U << 20;
constexpr std::chrono::milliseconds kInterval(50);

uint64_t resident_bytes() {
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

}  // namespace

std::jthread start_trimmer() {
  return std::jthread([](const std::stop_token& stop) {
    for (uint64_t trimmed = resident_bytes(); !stop.stop_requested(); std::this_thread::sleep_for(kInterval)) {
      if (resident_bytes() < trimmed + kGrowthBytes) continue;
      malloc_trim(0);
      trimmed = resident_bytes();
    }
  });
}

}  // namespace attnd::server
