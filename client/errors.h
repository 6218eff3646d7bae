// What the client's calls throw.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "attnd/common/reason.h"

namespace grpc {
class ClientContext;
class Status;
}  // namespace grpc

namespace attnd::client {

using attnd::Reason;

// A call did not succeed. It is one of the two kinds below.
class CallError : public std::runtime_error {
 public:
  CallError(int code, const std::string& message, std::string address)
      : std::runtime_error(message), code_(code), address_(std::move(address)) {}
  int code() const { return code_; }  // a grpc::StatusCode
  // The daemon's.
  const std::string& address() const { return address_; }

 private:
  int code_;
  std::string address_;
};

// The daemon said no, and the call changed nothing. `what()` is "<reason>: <the daemon's message>".
class Refused : public CallError {
 public:
  Refused(int code, const std::string& reason, const std::string& message, std::string address = {});
  Reason reason() const { return reason_; }

 private:
  Reason reason_;
};

// A deadline passed, the connection broke or the backend failed: the call may or may not have applied.
// A Session's call is safe to repeat. After a Stream's or a Lane's, open the name again and repeat it with `rewind`.
class OutcomeUnknown : public CallError {
 public:
  using CallError::CallError;
};

// Throws one of the above unless the finished call succeeded.
void throw_on_error(const grpc::Status& status, const grpc::ClientContext& context, const std::string& address = {});

}  // namespace attnd::client
