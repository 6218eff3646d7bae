#include "attnd/server/host/heap_trim.h"

#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <fstream>

#include "attnd/server/base/every.h"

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

std::jthread start_trimming_heap() {
  return every(kInterval, [trimmed = resident_bytes()]() mutable {
    if (resident_bytes() < trimmed + kGrowthBytes) return;
    malloc_trim(0);
    trimmed = resident_bytes();
  });
}

}  // namespace attnd::server
