#include "attnd/client/errors.h"

#include <grpcpp/client_context.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace attnd::client {
namespace {

Reason reason_named(std::string_view name) {
  constexpr std::array<std::string_view, static_cast<size_t>(Reason::kOther)> kNames = {
      "malformed",    "over-limit", "stale-handle", "no-sequence", "sequence-exists",
      "bad-position", "no-pages",   "no-slots",     "draining",    "unauthenticated"};
  return static_cast<Reason>(std::ranges::find(kNames, name) - kNames.begin());
}

}  // namespace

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
