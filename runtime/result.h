// How the engine says no. A refusal is a value, and means that the call changed nothing.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

#include "attnd/common/reason.h"

namespace attnd {

struct Refusal {
  Reason reason;
  std::string message;  // names the field, the value and the rule
};

// The engine could not start, or its backend has died or stopped answering. A call in progress has an unknown outcome.
class EngineError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A value or a refusal.
template <typename T = std::monostate>
class [[nodiscard]] Result {
 public:
  Result() = default;
  Result(T value) : held_(std::move(value)) {}            // NOLINT(google-explicit-constructor)
  Result(Refusal refusal) : held_(std::move(refusal)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return held_.index() == 0; }
  const Refusal& refusal() const { return std::get<Refusal>(held_); }

  // Throws std::logic_error, with the refusal's text, if the call was refused.
  T& value() & {
    if (!ok()) throw std::logic_error(std::string(name_of(refusal().reason)) + ": " + refusal().message);
    return std::get<T>(held_);
  }
  T value() && { return std::move(value()); }

 private:
  std::variant<T, Refusal> held_;
};

}  // namespace attnd
