#include "attnd/server/base/status.h"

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
    case Reason::kUnauthenticated: return grpc::UNAUTHENTICATED;
    case Reason::kOther: break;
  }
  return grpc::UNKNOWN;
}

}  // namespace attnd::server
