// gRPC's server: its limits and keepalive, on connections from a Listener.
#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <memory>
#include <thread>

#include "attnd/server/net/access.h"
#include "attnd/server/net/connections.h"
#include "attnd/server/rpc/service.h"

namespace attnd::server {

class GrpcServer {
 public:
  // Serves from now on. Throws std::runtime_error.
  GrpcServer(Listener& listener, const Access& access, Service& service, const Flags& flags, const Capacity& capacity,
             UploadLimit& uploads, Metrics& metrics);

  void stop_listening() { acceptor_ = {}; }
  // Returns when every call is over. Those that outlast the grace are cancelled.
  void finish_calls(std::chrono::milliseconds grace);

 private:
  void serve(lane::FileDescriptor socket);

  Connections connections_;
  std::jthread thread_watcher_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> inlet_;
  std::unique_ptr<grpc::Server> server_;
  std::jthread acceptor_;
};

}  // namespace attnd::server
