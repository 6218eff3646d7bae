#include "attnd/server/status.h"

#include <spdlog/spdlog.h>

namespace attnd::server {

grpc::StatusCode code_of(Reason reason) {
  switch (reason) {
    case Reason::kMalformed:
    case Reason::kOverLimit: return grpc::INVALID_ARGUMENT;
    case Reason::kStaleHandle: return grpc::ABORTED;
    case Reason::kNoSequence: return grpc::NOT_FOUND;
    case Reason::kSequenceExists: return grpc::ALREADY_EXISTS;
    case Reason::kBadPosition: return grpc::FAILED_PRECONDITION;
    case Reason::kNoPages:
    case Reason::kNoSlots: return grpc::RESOURCE_EXHAUSTED;
    case Reason::kDraining: return grpc::UNAVAILABLE;
  }
  return grpc::UNKNOWN;
}

grpc::Status run_call(grpc::ServerContext& context, const std::function<void()>& handler) {
  try {
    handler();
    return grpc::Status::OK;
  } catch (const Refused& refused) {
    spdlog::debug("refused a call as {}: {}", name_of(refused.reason), refused.what());
    context.AddTrailingMetadata("attnd-refused", name_of(refused.reason));
    return {code_of(refused.reason), refused.what()};
  } catch (const std::exception& error) {
    spdlog::warn("a call failed: {}", error.what());
    return {grpc::INTERNAL, error.what()};
  }
}

}  // namespace attnd::server
