#include "attnd/server/rpc/grpc_server.h"

#include <fcntl.h>

#include <algorithm>

#include "attnd/server/net/flow_window.h"
#include "attnd/server/rpc/call_threads.h"

namespace attnd::server {
namespace {

// A unary call's reply up to this size leaves in one write with its status. gRPC's default is 64 KiB.
constexpr int kLastReplyBytes = 1 << 20;
// gRPC's C++ client looks at an idle connection only every 5 s.
constexpr int kLeastPingMilliseconds = 6000;

void set_limits(grpc::ServerBuilder& builder, const Flags& flags, const Capacity& capacity) {
  auto quota = std::make_unique<grpc::ResourceQuota>();
  builder.SetResourceQuota(quota->Resize(capacity.grpc_bytes));
  limit_call_threads(std::move(quota), capacity.calls.value + capacity.spare_threads - 1);  // and one polls
  builder.SetMaxReceiveMessageSize(static_cast<int>(flags.engine.limits.message_bytes + kOversizeAllowance));
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, static_cast<int>(flags.load.calls + kSpareCalls));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, kLastReplyBytes);
  if (!flags.load.adapts_window) fix_flow_window(builder);
  // gRPC inflates a message before it looks at its size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

// A peer is pinged after half of the timeout, and has the other half to answer. It may ping once a second itself.
void set_keepalive(grpc::ServerBuilder& builder, std::chrono::milliseconds timeout) {
  const auto milliseconds = static_cast<int>(timeout.count());
  const int to_answer = std::max(milliseconds / 2, kLeastPingMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, milliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, milliseconds / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, to_answer);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", to_answer);  // where a current gRPC looks for that
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
}

}  // namespace

GrpcServer::GrpcServer(Listener& listener, const Access& access, Service& service, const Flags& flags,
                       const Capacity& capacity, UploadLimit& uploads, Metrics& metrics)
    : connections_(capacity.connections, flags.load.peer_timeout, uploads, metrics),
      thread_watcher_(watch_thread_limit()) {
  grpc::ServerBuilder builder;
  inlet_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, access.credentials());
  set_limits(builder, flags, capacity);
  set_keepalive(builder, flags.load.peer_timeout);
  builder.RegisterService(&service);
  server_ = builder.BuildAndStart();
  if (!server_) throw std::runtime_error("gRPC could not start; --log-level debug shows why");
  acceptor_ = listener.accept_all(std::bind_front(&GrpcServer::serve, this));
}

void GrpcServer::serve(lane::FileDescriptor socket) {
  if (!connections_.add(socket)) return;
  lane::require(fcntl(socket.get(), F_SETFL, O_NONBLOCK) == 0, "make a socket non-blocking");
  const int descriptor = socket.release();  // also as the listener's, which a current gRPC demands but does not use
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{descriptor, descriptor};
  inlet_->HandleNewConnection(&connection);
}

void GrpcServer::finish_calls(std::chrono::milliseconds grace) {
  server_->Shutdown(std::chrono::system_clock::now() + grace);
}

}  // namespace attnd::server
