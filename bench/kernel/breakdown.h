// Where a step's time goes, from the host's clock and the kernel's timeline.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>

#include "attnd/kernels/abi/timeline.h"

namespace attnd::bench {

constexpr std::array kStages = {"submit", "ring", "input", "first_byte", "streaming", "merge", "output"};

// In microseconds, by stage.
using Breakdown = std::array<double, kStages.size()>;

// The two clocks cannot be compared, so the ring's share is what is left over, in both directions.
inline Breakdown break_down(double submit_us, double total_us, abi::Timeline at) {
  for (size_t moment = 1; moment < abi::kMoments; ++moment) at[moment] = std::max(at[moment], at[moment - 1]);
  const auto between = [&](abi::Moment from, abi::Moment to) { return static_cast<double>(at[to] - at[from]) / 1e3; };
  return {submit_us,
          total_us - submit_us - between(abi::kPosted, abi::kAcknowledged),
          between(abi::kPosted, abi::kQueriesIn),
          between(abi::kQueriesIn, abi::kFirstKeysIn),
          between(abi::kFirstKeysIn, abi::kStreamed),
          between(abi::kStreamed, abi::kMerged),
          between(abi::kMerged, abi::kAcknowledged)};
}

}  // namespace attnd::bench
