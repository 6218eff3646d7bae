#include "attnd/runtime/queue/copy_pacer.h"

#include <algorithm>
#include <utility>

namespace attnd {

std::vector<ByteCopy> CopyPacer::take(std::span<ByteCopy>& left, uint64_t finished_jobs,
                                      std::chrono::steady_clock::time_point now) {
  if (std::exchange(finished_jobs_, finished_jobs) != finished_jobs) quiet_from_ = now + kQuietTime;
  std::vector<ByteCopy> taken;
  for (size_t room = now < quiet_from_ ? kBurstBytes : SIZE_MAX; room > 0 && !left.empty();) {
    ByteCopy& next = left.front();
    const size_t bytes = std::min(next.bytes, room);
    taken.push_back({next.to, next.from, bytes});
    next = {next.to + bytes, next.from + bytes, next.bytes - bytes};
    if (next.bytes == 0) left = left.subspan(1);
    room -= bytes;
  }
  return taken;
}

}  // namespace attnd
