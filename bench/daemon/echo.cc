// attnd-echo: what gRPC alone costs. It answers a step with its own q, k and v, on a free loopback port.
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <iostream>

#include "attnd/proto/attention.grpc.pb.h"

namespace attnd::bench {
namespace {

using Request = v1::AppendAttendRequest;
using Reply = v1::AppendAttendResponse;

class Echo final : public v1::AttentionService::Service {
  grpc::Status Describe(grpc::ServerContext* /*context*/, const v1::DescribeRequest* /*request*/,
                        v1::DescribeResponse* /*reply*/) override {
    return grpc::Status::OK;
  }

  grpc::Status Open(grpc::ServerContext* /*context*/, const v1::OpenRequest* /*request*/,
                    v1::OpenResponse* /*reply*/) override {
    return grpc::Status::OK;
  }

  grpc::Status AppendAttend(grpc::ServerContext* /*context*/, const Request* request, Reply* reply) override {
    *reply->mutable_out() = request->q();
    *reply->mutable_k_rd() = request->k();
    *reply->mutable_v_rd() = request->v();
    return grpc::Status::OK;
  }

  grpc::Status StreamAppendAttend(grpc::ServerContext* /*context*/,
                                  grpc::ServerReaderWriter<Reply, Request>* stream) override {
    Reply reply;
    for (Request request; stream->Read(&request);) {
      reply.mutable_out()->Swap(request.mutable_q());
      reply.mutable_k_rd()->Swap(request.mutable_k());
      reply.mutable_v_rd()->Swap(request.mutable_v());
      stream->Write(reply);
    }
    return grpc::Status::OK;
  }
};

}  // namespace
}  // namespace attnd::bench

int main() {
  attnd::bench::Echo echo;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  const auto server = builder.RegisterService(&echo).BuildAndStart();
  if (!server) return 1;
  std::cerr << "listening on 127.0.0.1:" << port << '\n';
  server->Wait();
}
