#include "attnd/server/grpc_server.h"

#include <fcntl.h>
#include <grpcpp/resource_quota.h>

#include <algorithm>

#include "attnd/server/flow_window.h"

namespace attnd::server {
namespace {

// A request up to this much over the limit is still received, so that it gets the contract's refusal.
constexpr uint64_t kOversizeAllowance = 64U << 20;
// At its own limit gRPC cancels any call, so uploads must never get there. Besides them, it counts these.
constexpr uint64_t kCallBytes = 1 << 20;        // the flow window
constexpr uint64_t kConnectionBytes = 2 << 20;  // buffers to read into
// A unary call's reply up to this size leaves in one write with its status. gRPC's default is 64 KiB.
constexpr int kLastReplyBytes = 1 << 20;
// Idle gRPC threads to keep. With the default of 2, concurrent clients make it start a thread for most calls.
constexpr int kIdleThreads = 64;
// Beyond --max-calls: for health and refusals.
constexpr int kSpareCalls = Calls::kMostProbes + 256;
// gRPC's C++ client looks at an idle connection only every 5 s.
constexpr int kLeastPingMilliseconds = 6000;

void set_limits(grpc::ServerBuilder& builder, const Flags& flags) {
  const LoadFlags& load = flags.load;
  const int calls = static_cast<int>(load.calls) + kSpareCalls;
  grpc::ResourceQuota quota;
  quota.Resize(2 * arriving_limit(flags) + calls * kCallBytes + load.connections * kConnectionBytes)
      .SetMaxThreads(calls + kIdleThreads);
  builder.SetResourceQuota(quota);
  builder.SetMaxReceiveMessageSize(static_cast<int>(flags.engine.limits.message_bytes + kOversizeAllowance));
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, calls);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, kLastReplyBytes);
  if (!load.adapts_window) fix_flow_window(builder);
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

uint64_t arriving_limit(const Flags& flags) {
  return std::max(flags.load.arriving_bytes, 2 * flags.engine.limits.message_bytes + kOversizeAllowance);
}

GrpcServer::GrpcServer(Listener& listener, const Access& access, Service& service, const Flags& flags, Uploads& uploads,
                       Metrics& metrics)
    : connections_(flags.load, uploads, metrics) {
  grpc::ServerBuilder builder;
  inlet_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, access.credentials());
  set_limits(builder, flags);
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
