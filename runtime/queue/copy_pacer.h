// Makes swaps leave room for steps. Both cross PCIe, and on a full link a step's command and results wait their turn.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "attnd/kernels/backend.h"

namespace attnd {

class CopyPacer {
 public:
  // The link is idle between one burst's end and the next one's start, which is most of the time.
  static constexpr size_t kBurstBytes = 256 << 10;
  // With no step for this long, copies have the link to themselves.
  static constexpr std::chrono::milliseconds kQuietTime{2};

  // Removes from `left` the copies to make next: a burst while jobs keep finishing, and otherwise all of them.
  std::vector<ByteCopy> take(std::span<ByteCopy>& left, uint64_t finished_jobs,
                             std::chrono::steady_clock::time_point now);

 private:
  uint64_t finished_jobs_ = 0;
  std::chrono::steady_clock::time_point quiet_from_;
};

}  // namespace attnd
