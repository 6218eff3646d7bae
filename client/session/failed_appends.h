// A row that leaves its position to the daemon builds on the appends before it. If one of those fails, and the caller
// does not know that yet, the row would land too early. This says which steps must be refused for that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>

namespace attnd::client {

// Steps are told apart by their place, which rises in the order that they are submitted.
class FailedAppends {
 public:
  static constexpr uint64_t kNever = UINT64_MAX;

  // The append at `place` has failed. Steps that are submitted before `known_at` may count on it.
  void add(uint32_t layer, std::span<const uint64_t> sequences, uint64_t place, uint64_t known_at = kNever) {
    for (const uint64_t sequence : sequences) {
      uint64_t& until = until_[{sequence, layer}];
      if (until <= place) until = known_at;  // otherwise it only shares an earlier failure
    }
  }

  // The caller has been told of a failure in these sequences. The steps that are still queued are before `known_at`.
  void report(uint32_t layer, std::span<const uint64_t> sequences, uint64_t known_at) {
    for (const uint64_t sequence : sequences) {
      const auto found = until_.find({sequence, layer});
      if (found == until_.end()) continue;
      found->second = std::min(found->second, known_at);
      if (known_at == 0) until_.erase(found);
    }
  }

  // One of the sequences in which the step at `place` may count on an append that has failed.
  std::optional<uint64_t> find(uint32_t layer, std::span<const uint64_t> sequences, uint64_t place) {
    for (const uint64_t sequence : sequences) {
      const auto found = until_.find({sequence, layer});
      if (found == until_.end()) continue;
      if (place < found->second) return sequence;
      until_.erase(found);
    }
    return std::nullopt;
  }

  // The sequences have been released.
  void forget(std::span<const uint64_t> sequences) {
    for (const uint64_t sequence : sequences) {
      until_.erase(until_.lower_bound({sequence, 0}), until_.upper_bound({sequence, UINT32_MAX}));
    }
  }

 private:
  std::map<std::pair<uint64_t, uint32_t>, uint64_t> until_;  // by sequence and layer
};

}  // namespace attnd::client
