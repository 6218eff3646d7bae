// Why a call is refused, for the engine and for its clients.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace attnd {

// The contract's reasons. Where several apply, a call gets the first.
enum class Reason : uint8_t {
  kMalformed,
  kOverLimit,
  kStaleHandle,
  kNoSequence,
  kSequenceExists,
  kBadPosition,
  kNoPages,
  kNoSlots,
  kDraining,
  kUnauthenticated,  // only from a daemon, which checks it before all others
  kOther,            // only in a client, for one that a newer daemon has added
};

// As the contract spells them.
inline constexpr std::array kReasonNames = {"malformed",       "over-limit",      "stale-handle", "no-sequence",
                                            "sequence-exists", "bad-position",    "no-pages",     "no-slots",
                                            "draining",        "unauthenticated", "other"};

constexpr const char* name_of(Reason reason) { return kReasonNames[static_cast<size_t>(reason)]; }

constexpr Reason reason_named(std::string_view name) {
  return static_cast<Reason>(std::find(kReasonNames.begin(), kReasonNames.end() - 1, name) - kReasonNames.begin());
}

}  // namespace attnd
