// AttentionService, on an engine.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <deque>
#include <functional>
#include <string>

#include "attnd/proto/attention.pb.h"
#include "attnd/runtime/engine.h"
#include "attnd/server/step_stream.h"

namespace attnd::server {

inline constexpr const char* kServiceName = "attnd.v1.AttentionService";

// Its methods take and give bytes, where the generated service would take messages. That way a request that does not
// parse gets the contract's refusal, and a reply's tensors are not first copied into a message.
class Service : public grpc::Service {
 public:
  explicit Service(Engine& engine);

 private:
  using Handler = std::function<grpc::ByteBuffer(grpc::ByteBuffer& request)>;

  void add_stream(const char* method);
  void add_unary(const char* method, Handler handler);
  // The same, for a handler that takes the parsed request.
  template <typename Request>
  void add_unary(const char* method, grpc::ByteBuffer (Service::*handler)(const Request&));
  const char* path_of(const char* method);

  SubmittedStep submit(grpc::ByteBuffer& bytes);
  grpc::ByteBuffer describe(const v1::DescribeRequest& request);
  grpc::ByteBuffer open(const v1::OpenRequest& request);
  grpc::ByteBuffer close(const v1::CloseRequest& request);
  grpc::ByteBuffer fork(const v1::ForkRequest& request);
  grpc::ByteBuffer release(const v1::ReleaseRequest& request);
  grpc::ByteBuffer read_cache(const v1::ReadCacheRequest& request);
  grpc::ByteBuffer list_sequences(const v1::ListSequencesRequest& request);

  Engine& engine_;
  const Description description_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them
};

}  // namespace attnd::server
