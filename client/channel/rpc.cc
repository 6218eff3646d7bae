#include "attnd/client/channel/rpc.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <deque>
#include <list>

#include "attnd/proto/channel/after_fork.h"
#include "attnd/proto/channel/secrets.h"

namespace attnd::client {
namespace {

using Stub = grpc::TemplatedGenericStub<Message, grpc::ByteBuffer>;

constexpr const char* kService = "/attnd.v1.AttentionService/";

// A method's request is named after it.
std::string method_of(const Message& request) {
  const std::string type(request.GetDescriptor()->name());
  return kService + type.substr(0, type.rfind("Request"));
}

}  // namespace

OutcomeUnknown timed_out(const std::string& address) {
  return {grpc::DEADLINE_EXCEEDED, "the daemon made no progress within the timeout", address};
}

struct Rpc::State {
  explicit State(Connection& connection) : address(connection.address()), channel(connection.channel()) {
    // gRPC's call credentials would do this only over TLS.
    if (connection.token().empty()) return;
    context.AddMetadata(channel::kAuthorizationKey, std::string(channel::kBearer) + connection.token());
  }

  std::optional<Event> wait(Clock::time_point deadline) {
    Event event{};
    const auto status = events.AsyncNext(&event.operation, &event.succeeded,
                                         std::chrono::system_clock::now() + (deadline - Clock::now()));
    return status == grpc::CompletionQueue::GOT_EVENT ? std::optional(event) : std::nullopt;
  }

  void handle(Event event) {
    if (event.operation == &reading && event.succeeded) {
      replies.emplace_back().Swap(&incoming);
      return stream->Read(&incoming, &reading);
    }
    *static_cast<bool*>(event.operation) = false;
    if (event.operation == &reading) stream->Finish(&status, &running);
    if (event.operation == &running && !stream && status.ok()) replies.emplace_back().Swap(&incoming);
  }

  // Handles what has happened, without waiting. True if nothing more will, so that it can be destroyed.
  bool settle() {
    while (running || writing) {
      const std::optional<Event> event = wait(Clock::now());
      if (!event) return false;
      handle(*event);
    }
    return true;
  }

  // Never destroyed, as threads outlive `main`.
  static std::list<std::unique_ptr<State>>& cancelled() {
    static auto& states = *new std::list<std::unique_ptr<State>>;
    return states;
  }
  static inline std::mutex cancelled_mutex;

  // Each of these is true until an operation completes, and its address is that operation's tag.
  bool writing = false;  // a stream's start, a request or the half-close
  bool reading = false;  // the last read
  bool running = true;   // the status

  const ForkGuard fork_guard;
  const std::string address;
  const std::shared_ptr<grpc::Channel> channel;
  grpc::CompletionQueue events;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<grpc::ByteBuffer>> unary;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, grpc::ByteBuffer>> stream;
  grpc::ByteBuffer incoming;
  std::deque<grpc::ByteBuffer> replies;
  grpc::Status status;
};

Rpc::Rpc(Connection& connection, const Message& request) {
  const channel::ForkLock no_fork;
  State& s = *(state_ = std::make_unique<State>(connection));
  s.unary = Stub(s.channel).PrepareUnaryCall(&s.context, method_of(request), request, &s.events);
  s.unary->StartCall();
  s.unary->Finish(&s.incoming, &s.status, &s.running);
}

Rpc::Rpc(Connection& connection, const char* method) {
  const channel::ForkLock no_fork;
  State& s = *(state_ = std::make_unique<State>(connection));
  s.stream = Stub(s.channel).PrepareCall(&s.context, kService + std::string(method), &s.events);
  s.writing = s.reading = true;
  s.stream->StartCall(&s.writing);
  s.stream->Read(&s.incoming, &s.reading);
}

// A cancelled call ends at once, unless it is stuck in a write to a daemon that has stopped reading. Then it is left
// for a later call to destroy.
Rpc::~Rpc() {
  if (state_->fork_guard.is_inherited()) {
    std::ignore = state_.release();
    return;
  }
  const channel::ForkLock no_fork;
  if (!state_->running && !state_->writing) {
    state_.reset();
    return;
  }
  state_->context.TryCancel();
  const std::scoped_lock lock(State::cancelled_mutex);
  std::list<std::unique_ptr<State>>& cancelled = State::cancelled();
  cancelled.push_back(std::move(state_));
  cancelled.remove_if([](const auto& state) { return !state->fork_guard.is_inherited() && state->settle(); });
}

std::optional<Rpc::Event> Rpc::wait(Clock::time_point deadline) {
  const channel::ForkLock no_fork;
  return state_->wait(deadline);
}

void Rpc::handle(std::optional<Event> event) {
  const channel::ForkLock no_fork;
  if (event) state_->handle(*event);
}

bool Rpc::is_stream() const { return state_->stream != nullptr; }

bool Rpc::can_write() const { return state_->reading && !state_->writing; }

void Rpc::write(const Message* request) {
  const channel::ForkLock no_fork;
  state_->writing = true;
  request != nullptr ? state_->stream->Write(*request, &state_->writing) : state_->stream->WritesDone(&state_->writing);
}

bool Rpc::read(Message& reply) {
  if (state_->replies.empty()) return false;
  const channel::ForkLock no_fork;
  const grpc::Status parsed = grpc::SerializationTraits<Message>::Deserialize(&state_->replies.front(), &reply);
  state_->replies.pop_front();
  if (!parsed.ok()) throw OutcomeUnknown(grpc::INTERNAL, "the reply does not parse", state_->address);
  return true;
}

bool Rpc::is_over() const { return !state_->running; }

bool Rpc::has_failed() const { return is_over() && !state_->status.ok(); }

void Rpc::throw_failure() const {
  throw_on_error(state_->status, state_->context, state_->address);
  throw OutcomeUnknown(grpc::INTERNAL, "the call ended without a reply to every request", state_->address);
}

}  // namespace attnd::client
