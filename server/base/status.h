// How a call that does not succeed ends. Handlers throw, and a Call or a Lane tells the client.
#pragma once

#include <grpcpp/support/status.h>

#include <stdexcept>
#include <utility>

#include "attnd/runtime/result.h"

namespace attnd::server {

struct Refused : std::runtime_error {
  explicit Refused(const Refusal& refusal) : std::runtime_error(refusal.message), reason(refusal.reason) {}
  Reason reason;
};

// The caller has cancelled or run out of time, so its work is not begun.
struct Abandoned : std::runtime_error {
  Abandoned() : std::runtime_error("the caller had gone before its work began") {}
};

template <typename T>
T accepted(Result<T> result) {
  if (!result.ok()) throw Refused(result.refusal());
  return std::move(result).value();
}

grpc::StatusCode code_of(Reason reason);

}  // namespace attnd::server
