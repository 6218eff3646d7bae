#include "attnd/client/client.h"

#include <grpcpp/support/status_code_enum.h>

#include <algorithm>

#include "attnd/client/channel/transfer.h"
#include "attnd/client/session/call_queue.h"
#include "attnd/client/session/lease.h"

namespace attnd::client {
namespace {

using std::chrono::seconds;

// For a close that the daemon may not live to answer.
constexpr seconds kDrainingTimeout(2);
// A request this much over the limit is still sent, so that the daemon can say what else is wrong with it.
constexpr uint64_t kSpareBytes = 1 << 20;

template <typename Response>
Response ask(Connection& connection, const Message& request) {
  Response response;
  connection.call(request, response, connection.timeout());
  return response;
}

uint32_t on_the_wire(seconds lease) {
  if (lease.count() >= 0 && lease.count() <= UINT32_MAX) return static_cast<uint32_t>(lease.count());
  throw Refused(grpc::INVALID_ARGUMENT, "malformed",
                "lease is " + std::to_string(lease.count()) + " s, but must fit 32 bits");
}

template <typename Response, typename Request>
std::shared_ptr<Call> make_call(Request request, uint64_t handle) {
  if constexpr (requires { request.set_handle(handle); }) request.set_handle(handle);
  return std::make_shared<Call>(std::make_unique<Request>(std::move(request)), std::make_unique<Response>());
}

// As many as it takes to stay within the daemon's limits, and at least one.
std::vector<v1::ReleaseRequest> releases_of(const std::vector<uint64_t>& sequences, const v1::Limits& limits) {
  constexpr uint64_t kIdBytes = 10;
  const uint64_t most = std::clamp<uint64_t>(limits.message_bytes() / kIdBytes - 4, 1, 1 << 20);
  std::vector<v1::ReleaseRequest> requests(1);
  for (const uint64_t sequence : sequences) {
    if (static_cast<uint64_t>(requests.back().sequences_size()) == most) requests.emplace_back();
    requests.back().add_sequences(sequence);
  }
  return requests;
}

}  // namespace

v1::Row& add_row(Step& step, uint64_t sequence, std::optional<uint32_t> position, uint32_t tokens) {
  v1::Row& row = *step.add_rows();
  row.set_sequence(sequence);
  row.set_position(position.value_or(0));
  row.set_at_end(!position);
  row.set_tokens(tokens);
  return row;
}

struct Session::State {
  State(const std::shared_ptr<Connection>& to, v1::DescribeResponse described, v1::OpenResponse reply,
        std::shared_ptr<LaneChannel> lane)
      : connection(to),
        daemon(std::move(described)),
        layers(daemon),
        opened(std::move(reply)),
        calls(make_unforkable<CallQueue>(to, opened.handle(), daemon, std::move(lane))),
        lease(to, opened.handle()) {}

  void end(const std::string& cause) {
    calls->end(cause);
    lease.renew({});
  }

  const std::shared_ptr<Connection> connection;
  const v1::DescribeResponse daemon;
  const Layers layers;
  const v1::OpenResponse opened;
  const std::shared_ptr<CallQueue> calls;
  Lease lease;
  std::atomic<std::optional<uint32_t>> given_lease;
};

// Client

Client::Client(const std::string& address, std::chrono::milliseconds timeout, const Credentials& credentials,
               std::chrono::milliseconds reconnect_timeout)
    : connection_(make_unforkable<Connection>(address, timeout, credentials, reconnect_timeout)) {}

Client Client::another() const { return Client(connection_->another()); }

const std::string& Client::address() const { return connection_->address(); }

v1::DescribeResponse Client::describe() const { return ask<v1::DescribeResponse>(*connection_, v1::DescribeRequest()); }

std::map<std::string, double> Client::metrics() const {
  const auto response = ask<v1::ReadMetricsResponse>(*connection_, v1::ReadMetricsRequest());
  return {response.values().begin(), response.values().end()};
}

std::vector<v1::Name> Client::names() const {
  const auto response = ask<v1::ListNamesResponse>(*connection_, v1::ListNamesRequest());
  return {response.names().begin(), response.names().end()};
}

std::vector<v1::Sequence> Client::sequences_of(const std::string& name) const {
  v1::ListSequencesRequest request;
  request.set_name(name);
  const auto response = ask<v1::ListSequencesResponse>(*connection_, request);
  return {response.sequences().begin(), response.sequences().end()};
}

uint64_t Client::drop_prefixes() const {
  return ask<v1::DropPrefixesResponse>(*connection_, v1::DropPrefixesRequest()).pages();
}

v1::Contents Client::save(const std::filesystem::path& path) const { return save_to(*connection_, 0, path); }

v1::Contents Client::restore(const std::filesystem::path& path) const {
  return restore_from(*connection_, 0, path, describe().limits());
}

std::shared_ptr<LaneChannel> Client::lane(const std::string& path) const {
  return make_unforkable<LaneChannel>(*connection_, path, describe().instance(), connection_->timeout());
}

Session Client::open(const std::string& name, std::optional<seconds> lease, const OpenOptions& options) const {
  v1::OpenRequest request;
  request.set_name(name);
  request.set_lease_seconds(on_the_wire(lease.value_or(kDefaultLease)));
  request.set_for_move(options.for_move);
  const v1::DescribeResponse daemon = describe();
  const auto state =
      make_unforkable<Session::State>(connection_, daemon, ask<v1::OpenResponse>(*connection_, request), options.lane);
  if (lease) state->given_lease = request.lease_seconds();
  state->lease.renew(lease.value_or(kDefaultLease));
  return Session(state);
}

std::shared_ptr<grpc::Channel> Client::channel() const { return connection_->channel(); }

// Pending

PendingCall::PendingCall(std::shared_ptr<CallQueue> queue, std::shared_ptr<Call> call)
    : queue_(std::move(queue)), call_(std::move(call)) {}

bool PendingCall::wait_for(std::chrono::nanoseconds limit) const { return queue_->wait(*call_, time_after(limit)); }

Message& PendingCall::wait_for_reply() const {
  queue_->wait(*call_, Clock::time_point::max());
  queue_->throw_if_failed(*call_);
  return *call_->reply;
}

// Session

uint64_t Session::handle() const { return state_->opened.handle(); }
bool Session::resumed() const { return state_->opened.resumed(); }
Client Session::client() const { return Client(state_->connection); }
const v1::DescribeResponse& Session::daemon() const { return state_->daemon; }
const Layers& Session::layers() const { return state_->layers; }
Connection& Session::connection() const { return *state_->connection; }

// Far over its limit, the daemon drops a request with no refusal, and that would be repeated in vain.
template <typename Response, typename Request>
Pending<Response> Session::queue(Request request, bool will_wait) const {
  if (const uint64_t bytes = request.ByteSizeLong(), most = daemon().limits().message_bytes();
      bytes > most + kSpareBytes) {
    throw Refused(grpc::INVALID_ARGUMENT, "over-limit",
                  "the request takes " + std::to_string(bytes) + " bytes, but limits.message_bytes allows " +
                      std::to_string(most),
                  connection().address());
  }
  const std::shared_ptr<Call> call = make_call<Response>(std::move(request), handle());
  state_->calls->add(call, will_wait);
  return {state_->calls, call};
}

template <typename Response, typename Request>
Response Session::call(Request request) const {
  return std::move(queue<Response>(std::move(request), true).wait());
}

// For a call that starts these sequences. A caller that is interrupted never hears of them, so they are released.
template <typename Response, typename Request>
Response Session::start(Request request, const std::vector<uint64_t>& sequences) const {
  const Pending<Response> pending = queue<Response>(std::move(request), true);
  try {
    pending.wait_for(std::chrono::nanoseconds::max());
    Interruptible::check();
  } catch (...) {
    release_later(sequences, pending.call_);
    throw;
  }
  return pending.wait();
}

Reply Session::step(Step& step) const {
  step.set_handle(handle());
  return call<Reply>(step);
}

Reply Session::step(Step&& step, const std::function<void()>& meanwhile) const {
  const Pending<Reply> pending = queue<Reply>(std::move(step), true);
  try {
    if (meanwhile) meanwhile();
  } catch (...) {
    state_->calls->abandon(*pending.call_);
    throw;
  }
  return std::move(pending.wait());
}

Pending<Reply> Session::submit(Step step) const { return queue<Reply>(std::move(step), false); }

void Session::reserve(const Step* step) const {
  v1::ReserveRequest request;
  if (step != nullptr) *request.mutable_step() = *step;
  call<v1::ReserveResponse>(std::move(request));
}

void Session::fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length) const {
  v1::ForkRequest request;
  request.set_source(source);
  request.mutable_targets()->Assign(targets.begin(), targets.end());
  if (length) request.set_length(*length);
  start<v1::ForkResponse>(std::move(request), targets);
}

void Session::import(const Session& from, uint64_t sequence, const v1::Lineage& lineage) const {
  v1::ImportRequest request;
  request.set_source_handle(from.handle());
  request.set_sequence(sequence);
  *request.mutable_lineage() = lineage;
  call<v1::ImportResponse>(std::move(request));
}

uint32_t Session::keep_paths(const std::vector<v1::KeptPath>& paths) const {
  v1::KeepPathsRequest request;
  request.mutable_paths()->Assign(paths.begin(), paths.end());
  return call<v1::KeepPathsResponse>(std::move(request)).free_pages();
}

uint32_t Session::swap_out(const std::vector<uint64_t>& sequences) const {
  v1::SwapOutRequest request;
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  return call<v1::SwapOutResponse>(std::move(request)).free_pages();
}

uint32_t Session::truncate(uint32_t layer, const std::vector<uint64_t>& sequences,
                           const std::vector<uint32_t>& lengths) const {
  v1::TruncateRequest request;
  request.set_layer(layer);
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  request.mutable_lengths()->Assign(lengths.begin(), lengths.end());
  return call<v1::TruncateResponse>(std::move(request)).free_pages();
}

// All of its requests are queued before the first wait, which may be interrupted.
uint32_t Session::release(const std::vector<uint64_t>& sequences) const {
  std::vector<Pending<v1::ReleaseResponse>> parts;
  for (v1::ReleaseRequest& request : releases_of(sequences, daemon().limits())) {
    parts.push_back(queue<v1::ReleaseResponse>(std::move(request), true));
  }
  for (const auto& part : parts) part.wait();
  return parts.back().wait().free_pages();
}

void Session::discard(const std::vector<uint64_t>& sequences) const { release_later(sequences, nullptr); }

void Session::release_later(const std::vector<uint64_t>& sequences, const std::shared_ptr<Call>& only_if) const try {
  for (v1::ReleaseRequest& request : releases_of(sequences, daemon().limits())) {
    const std::shared_ptr<Call> call = make_call<v1::ReleaseResponse>(std::move(request), handle());
    call->is_owed = true;
    call->only_if = only_if;
    state_->calls->add(call, false);
  }
} catch (const Refused&) {  // NOLINT(bugprone-empty-catch): the session has ended, or is the parent's
}

uint32_t Session::publish(uint64_t sequence, std::string_view keys) const {
  v1::PublishRequest request;
  request.set_sequence(sequence);
  request.set_keys(std::string(keys));
  return call<v1::PublishResponse>(std::move(request)).tokens();
}

uint32_t Session::adopt(uint64_t sequence, std::string_view keys) const {
  v1::AdoptRequest request;
  request.set_sequence(sequence);
  request.set_keys(std::string(keys));
  return start<v1::AdoptResponse>(std::move(request), {sequence}).tokens();
}

uint64_t Session::drop_prefixes() const { return call<v1::DropPrefixesResponse>(v1::DropPrefixesRequest()).pages(); }

// In these two, the empty release is answered after every earlier call.
v1::Contents Session::save(const std::filesystem::path& path) const {
  release({});
  return save_to(connection(), handle(), path);
}

v1::Contents Session::restore(const std::filesystem::path& path, const std::function<bool()>& confirm) const {
  release({});
  return restore_from(connection(), handle(), path, daemon().limits(), confirm);
}

v1::ReadCacheResponse Session::read(v1::ReadCacheRequest request) const {
  return call<v1::ReadCacheResponse>(std::move(request));
}

Pending<v1::ReadCacheResponse> Session::submit(v1::ReadCacheRequest request) const {
  return queue<v1::ReadCacheResponse>(std::move(request), false);
}

std::vector<v1::Sequence> Session::list(const std::vector<uint64_t>& only) const {
  v1::ListSequencesRequest request;
  request.mutable_sequences()->Assign(only.begin(), only.end());
  const auto response = call<v1::ListSequencesResponse>(std::move(request));
  return {response.sequences().begin(), response.sequences().end()};
}

v1::DescribeResponse Session::describe() const { return call<v1::DescribeResponse>(v1::DescribeRequest()); }

void Session::rename(const std::string& name, std::optional<seconds> lease, uint64_t tag,
                     const std::optional<v1::Lineage>& lineage) const {
  v1::RenameRequest request;
  request.set_name(name);
  request.set_lease_seconds(lease ? on_the_wire(*lease) : state_->given_lease.load().value_or(kDefaultLease.count()));
  request.set_tag(tag);
  if (lineage) *request.mutable_lineage() = *lineage;
  call<v1::RenameResponse>(request);
  if (!lease) return;
  state_->given_lease = request.lease_seconds();
  state_->lease.renew(*lease);
}

void Session::close() const {
  const bool is_draining = state_->calls->has_seen_draining();
  if (is_draining) hurry(kDrainingTimeout);
  try {
    call<v1::CloseResponse>(v1::CloseRequest());
  } catch (const OutcomeUnknown&) {
    if (!is_draining) throw;  // otherwise the daemon has gone, and the sequences with it
  }
  state_->end("the cache is closed");
}

void Session::detach(std::optional<seconds> lease) const {
  v1::DetachRequest request;
  request.set_lease_seconds(lease ? on_the_wire(*lease) : state_->given_lease.load().value_or(0));
  call<v1::DetachResponse>(std::move(request));
  state_->end("the client has detached");
}

void Session::hurry(std::chrono::milliseconds timeout) const { state_->calls->hurry(timeout); }

void Session::disconnect() const { state_->end("the cache is closed"); }

Session Session::reader() const {
  return Session(make_unforkable<State>(connection().another(), daemon(), state_->opened, nullptr));
}

Stream Session::stream() const { return {*this, state_->connection}; }

Lane Session::lane(const std::string& path) const {
  connection().check_not_inherited();
  return {*this, make_unforkable<LaneChannel>(connection(), path, daemon().instance(), connection().timeout())};
}

}  // namespace attnd::client
