#pragma once

#include <spdlog/fmt/fmt.h>

#include <optional>

#include "attnd/runtime/result.h"

namespace attnd {

// The outcome of a check: nothing, or the first rule that was broken.
using Objection = std::optional<Refusal>;

template <typename... Args>
Refusal refuse(Reason reason, fmt::format_string<Args...> message, Args&&... args) {
  return {reason, fmt::format(message, std::forward<Args>(args)...)};
}

template <typename... Args>
Refusal malformed(fmt::format_string<Args...> message, Args&&... args) {
  return refuse(Reason::kMalformed, message, std::forward<Args>(args)...);
}

// Of two objections, the one that the contract lists first.
inline Objection first_of(Objection a, Objection b) { return !a || (b && b->reason < a->reason) ? b : a; }

}  // namespace attnd
