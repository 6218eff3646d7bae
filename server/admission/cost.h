// What a call will ask of the host's memory and of the backend, judged from its arguments, which need not be valid.
#pragma once

#include <chrono>
#include <cstdint>

#include "attnd/runtime/config.h"
#include "attnd/runtime/step.h"

namespace attnd::server {

struct Cost {
  uint64_t bytes;                 // at most: staged tensors, page tables and plans
  std::chrono::nanoseconds time;  // roughly, and as if no prefix were shared
};

Cost cost_of(const Step& step, const Description& engine);
Cost cost_of(const CacheRead& read, const Description& engine);

// For which a fork or the like holds up other calls, if it handles that many sequences of each of these lengths.
std::chrono::nanoseconds time_for_tables(std::span<const uint32_t> lengths, uint64_t times, const Description& engine);

}  // namespace attnd::server
