// The part of the client that needs gRPC's headers. Schedulers do not include it.
#pragma once

#include <grpcpp/channel.h>

#include <chrono>
#include <memory>
#include <string>

#include "attnd/proto/attention.grpc.pb.h"

namespace attnd::client {

struct Connection {
  std::shared_ptr<grpc::Channel> channel;
  v1::AttentionService::Stub stub;
  std::chrono::milliseconds timeout;
  std::string token;  // empty if there is none

  // Returns the context.
  grpc::ClientContext* authorise(grpc::ClientContext& context) const;
  std::chrono::system_clock::time_point deadline() const { return std::chrono::system_clock::now() + timeout; }
};

}  // namespace attnd::client
