// How a call that does not succeed ends. Handlers throw, and `run_call` makes the status.
#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <stdexcept>
#include <utility>

#include "attnd/runtime/result.h"

namespace attnd::server {

struct Refused : std::runtime_error {
  explicit Refused(const Refusal& refusal) : std::runtime_error(refusal.message), reason(refusal.reason) {}
  Reason reason;
};

template <typename T>
T accepted(Result<T> result) {
  if (!result.ok()) throw Refused(result.refusal());
  return std::move(result).value();
}

grpc::StatusCode code_of(Reason reason);

// Refused becomes the contract's code and trailer. Any other exception is INTERNAL, with no trailer: outcome unknown.
grpc::Status run_call(grpc::ServerContext& context, const std::function<void()>& handler);

}  // namespace attnd::server
