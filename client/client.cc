#include "attnd/client/client.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "attnd/client/connection.h"
#include "attnd/proto/channel/secrets.h"
#include "attnd/proto/channel/start.h"

namespace attnd::client {
namespace {

using Stub = v1::AttentionService::Stub;

Reason reason_named(std::string_view name) {
  constexpr std::array<std::string_view, static_cast<size_t>(Reason::kOther)> kNames = {
      "malformed",    "over-limit", "stale-handle", "no-sequence", "sequence-exists",
      "bad-position", "no-pages",   "no-slots",     "draining",    "unauthenticated"};
  return static_cast<Reason>(std::ranges::find(kNames, name) - kNames.begin());
}

template <typename Request, typename Response>
Response call(Connection& connection, grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
              const Request& request) {
  grpc::ClientContext context;
  context.set_deadline(connection.deadline());
  Response response;
  throw_on_error((connection.stub.*method)(connection.authorise(context), request, &response), context);
  return response;
}

template <typename Request>
Request request_from(const Session& session) {
  Request request;
  request.set_handle(session.handle());
  return request;
}

std::shared_ptr<grpc::ChannelCredentials> channel_credentials(const Credentials& from) {
  if (!from.tls && !from.tls_ca && !from.tls_cert && !from.tls_key && !from.tls_server_name) {
    return grpc::InsecureChannelCredentials();
  }
  if (from.tls_cert.has_value() != from.tls_key.has_value()) {
    throw std::runtime_error("a client's TLS certificate and its key must be given together");
  }
  grpc::SslCredentialsOptions tls;
  if (from.tls_ca) tls.pem_root_certs = channel::read_certificates(*from.tls_ca);
  if (from.tls_cert) tls.pem_cert_chain = channel::read_certificates(*from.tls_cert);
  if (from.tls_key) tls.pem_private_key = channel::read_private_key(*from.tls_key, tls.pem_cert_chain);
  return grpc::SslCredentials(tls);
}

}  // namespace

// gRPC's call credentials would do this only over TLS.
grpc::ClientContext* Connection::authorise(grpc::ClientContext& context) const {
  if (!token.empty()) context.AddMetadata(channel::kAuthorizationKey, std::string(channel::kBearer) + token);
  return &context;
}

Refused::Refused(int code, const std::string& reason, const std::string& message)
    : CallError(code, reason + ": " + message), reason_(reason_named(reason)) {}

void throw_on_error(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return;
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto reason = trailers.find("attnd-refused");
  if (reason == trailers.end()) throw OutcomeUnknown(status.error_code(), status.error_message());
  throw Refused(status.error_code(), {reason->second.data(), reason->second.size()}, status.error_message());
}

v1::Row& add_row(Step& step, uint64_t sequence, uint32_t position, uint32_t tokens) {
  v1::Row& row = *step.add_rows();
  row.set_sequence(sequence);
  row.set_position(position);
  row.set_tokens(tokens);
  return row;
}

Client::Client(const std::string& address, std::chrono::milliseconds timeout, const Credentials& credentials) {
  channel::start_grpc();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);               // the retry layer buffers every message that is sent
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);  // by default a restart can go unseen for two minutes
  if (credentials.tls_server_name) arguments.SetSslTargetNameOverride(*credentials.tls_server_name);
  const std::string token = credentials.token_file ? channel::read_token(*credentials.token_file) : "";
  const auto channel = grpc::CreateCustomChannel(address, channel_credentials(credentials), arguments);
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);  // a deadline must not overflow the clock
  connection_ = std::make_shared<Connection>(Connection{channel, Stub(channel), std::min(timeout, kLongest), token});
}

v1::DescribeResponse Client::describe() const { return call(*connection_, &Stub::Describe, v1::DescribeRequest()); }

std::map<std::string, double> Client::metrics() const {
  const auto response = call(*connection_, &Stub::ReadMetrics, v1::ReadMetricsRequest());
  return {response.values().begin(), response.values().end()};
}

std::vector<v1::Name> Client::names() const {
  const auto response = call(*connection_, &Stub::ListNames, v1::ListNamesRequest());
  return {response.names().begin(), response.names().end()};
}

Session Client::open(const std::string& name, std::chrono::seconds lease) const {
  v1::OpenRequest request;
  request.set_name(name);
  request.set_lease_seconds(static_cast<uint32_t>(lease.count()));
  return {connection_, call(*connection_, &Stub::Open, request)};
}

std::shared_ptr<grpc::Channel> Client::channel() const { return connection_->channel; }

Session::Session(std::shared_ptr<Connection> connection, v1::OpenResponse opened)
    : connection_(std::move(connection)), opened_(std::move(opened)) {}

Reply Session::step(Step& step) const {
  step.set_handle(handle());
  return call(*connection_, &Stub::AppendAttend, step);
}

void Session::reserve(const Step* step) const {
  auto request = request_from<v1::ReserveRequest>(*this);
  if (step != nullptr) *request.mutable_step() = *step;
  call(*connection_, &Stub::Reserve, request);
}

Stream Session::stream() const { return {connection_, handle()}; }

Lane Session::lane(const std::string& path) const { return {*connection_, path, handle()}; }

void Session::fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length) const {
  auto request = request_from<v1::ForkRequest>(*this);
  request.set_source(source);
  request.mutable_targets()->Assign(targets.begin(), targets.end());
  if (length) request.set_length(*length);
  call(*connection_, &Stub::Fork, request);
}

uint32_t Session::truncate(uint32_t layer, const std::vector<uint64_t>& sequences,
                           const std::vector<uint32_t>& lengths) const {
  auto request = request_from<v1::TruncateRequest>(*this);
  request.set_layer(layer);
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  request.mutable_lengths()->Assign(lengths.begin(), lengths.end());
  return call(*connection_, &Stub::Truncate, request).free_pages();
}

uint32_t Session::release(const std::vector<uint64_t>& sequences) const {
  auto request = request_from<v1::ReleaseRequest>(*this);
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  return call(*connection_, &Stub::Release, request).free_pages();
}

v1::ReadCacheResponse Session::read(v1::ReadCacheRequest request) const {
  request.set_handle(handle());
  return call(*connection_, &Stub::ReadCache, request);
}

std::vector<v1::Sequence> Session::list() const {
  const auto response = call(*connection_, &Stub::ListSequences, request_from<v1::ListSequencesRequest>(*this));
  return {response.sequences().begin(), response.sequences().end()};
}

void Session::rename(const std::string& name, std::chrono::seconds lease, uint64_t tag) const {
  auto request = request_from<v1::RenameRequest>(*this);
  request.set_name(name);
  request.set_lease_seconds(static_cast<uint32_t>(lease.count()));
  request.set_tag(tag);
  call(*connection_, &Stub::Rename, request);
}

void Session::close() const { call(*connection_, &Stub::Close, request_from<v1::CloseRequest>(*this)); }

}  // namespace attnd::client
