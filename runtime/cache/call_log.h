// What became of a handle's latest numbered calls, so that a repeat gets the first one's answer.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/step.h"

namespace attnd {

// A step's results are not kept. They are computed again, from the tokens that it left in the cache.
struct Outcome {
  uint64_t call = 0;
  Objection refusal;
  uint32_t count = 0;               // that it returned: of free pages, or of tokens
  uint64_t version = 0;             // the cache's, after a step
  std::vector<uint32_t> positions;  // that a step's `at_end` rows were given
};

class CallLog {
 public:
  static constexpr size_t kLength = 64;

  // Whether a call with that number can no longer be a new one.
  bool has_passed(uint64_t call) const { return call != 0 && call <= highest_; }
  void pass(uint64_t call) { highest_ = std::max(highest_, call); }

  const Outcome* find(uint64_t call) const {
    const auto found = std::ranges::find(outcomes_, call, &Outcome::call);
    return found == outcomes_.end() ? nullptr : &*found;
  }

  void record(Outcome outcome) {
    if (outcome.call == 0) return;
    pass(outcome.call);
    if (outcomes_.size() == kLength) outcomes_.pop_front();
    outcomes_.push_back(std::move(outcome));
  }

  std::vector<Verdict> verdicts() const {
    std::vector<Verdict> verdicts;
    for (const Outcome& outcome : outcomes_) verdicts.push_back({outcome.call, !outcome.refusal});
    return verdicts;
  }

  // A step with more rows than the name has sequences cannot be computed again. Dropping its positions keeps the logs
  // of all names in proportion to the limit on sequences.
  void shrink(size_t sequences) {
    for (Outcome& outcome : outcomes_) {
      if (outcome.positions.size() > sequences) outcome.positions = std::vector<uint32_t>();
    }
  }

 private:
  uint64_t highest_ = 0;
  std::deque<Outcome> outcomes_;
};

}  // namespace attnd
