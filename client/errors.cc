#include "attnd/client/errors.h"

#include <grpcpp/client_context.h>

namespace attnd::client {

Refused::Refused(int code, const std::string& reason, const std::string& message, std::string address)
    : CallError(code, reason + ": " + message, std::move(address)), reason_(reason_named(reason)) {}

void throw_on_error(const grpc::Status& status, const grpc::ClientContext& context, const std::string& address) {
  if (status.ok()) return;
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto reason = trailers.find("attnd-refused");
  if (reason == trailers.end()) throw OutcomeUnknown(status.error_code(), status.error_message(), address);
  throw Refused(status.error_code(), {reason->second.data(), reason->second.size()}, status.error_message(), address);
}

}  // namespace attnd::client
