#include "attnd/server/rpc/call.h"

#include <grpcpp/support/method_handler.h>
#include <spdlog/spdlog.h>

#include "attnd/common/on_exit.h"
#include "attnd/runtime/refuse.h"
#include "attnd/server/host/host_limits.h"

namespace attnd::server {

using namespace std::chrono_literals;

bool Call::read(grpc::ByteBuffer& request) {
  reader_->begin();
  const bool has_come = stream_->Read(&request);
  reader_->end(request.Length());
  return has_come;
}

grpc::ByteBuffer Call::read_first() {
  grpc::ByteBuffer request;
  if (read(request)) return request;
  if (is_gone()) throw Abandoned();
  throw Refused(malformed("the call has no request, but must have one"));
}

bool Call::write(const grpc::ByteBuffer& reply) {
  start_timing(reply);
  const bool written = stream_->Write(reply);
  unread_after_ = Clock::time_point::max();
  return written;
}

void Call::write_last(const grpc::ByteBuffer& reply) {
  start_timing(reply);
  stream_->WriteLast(reply, {});
}

void Call::start_timing(const grpc::ByteBuffer& reply) {
  unread_after_ = Clock::now() + 2s + 1000ms * reply.Length() / (128U << 20);
}

void Call::cancel(grpc::StatusCode code, const char* message) {
  grpc_call_cancel_with_status(context_->c_call(), static_cast<grpc_status_code>(code), message, nullptr);
}

// gRPC's own handler sends the status, and waits for the last reply to leave. The Call outlives that.
class Calls::Handler : public grpc::internal::MethodHandler {
 public:
  Handler(Calls& calls, Kind kind, Serve serve) : calls_(calls), kind_(kind), serve_(std::move(serve)) {}

  void RunHandler(const HandlerParameter& parameter) override {
    Call call;
    const OnExit remove([&] { calls_.remove(call); });
    const auto run = [&](Handler*, grpc::ServerContext* context, auto* stream) {
      call.context_ = context;
      call.stream_ = stream;
      return calls_.run(call, kind_, serve_);
    };
    grpc::internal::BidiStreamingHandler<Handler, grpc::ByteBuffer, grpc::ByteBuffer>(run, this).RunHandler(parameter);
  }

 private:
  Calls& calls_;
  const Kind kind_;
  const Serve serve_;
};

Calls::Calls(Capacity capacity, const Access& access, UploadLimit& uploads, Metrics& metrics)
    : capacity_(std::move(capacity)), access_(access), uploads_(uploads), metrics_(metrics) {
  metrics.add_gauge("attnd_arriving_bytes", "Requests that are not yet parsed.", [this] { return uploads_.bytes(); });
  metrics.add_gauge("attnd_calls", "gRPC calls and streams in progress.", [this] {
    const std::scoped_lock lock(mutex_);
    return calls_.size();
  });
}

grpc::internal::MethodHandler* Calls::make_handler(Kind kind, Serve serve) {
  return new Handler(*this, kind, std::move(serve));
}

grpc::Status Calls::run(Call& call, Kind kind, const Serve& serve) {
  try {
    kind == Kind::kProbe ? add_probe(call) : add(call);
    call.reader_.emplace(uploads_, peer_in(call.context().peer()), [this, &call] { cancel_upload(call); });
    serve(call);
    return call.status_;
  } catch (const Refused& refused) {
    metrics_.count(refused);
    call.context_->AddTrailingMetadata("attnd-refused", name_of(refused.reason));
    return {code_of(refused.reason), refused.what()};
  } catch (const Abandoned& abandoned) {
    metrics_.count(Drop::kAbandonedCall);
    return {grpc::CANCELLED, abandoned.what()};
  } catch (const std::exception& error) {
    const std::string cause = cause_of(error);
    spdlog::warn("a call failed: {}", cause);
    return {grpc::INTERNAL, cause};
  }
}

void Calls::add(Call& call) {
  if (const Objection objection = access_.check(call.context())) throw Refused(*objection);
  const std::scoped_lock lock(mutex_);
  if (const Cap& most = capacity_.calls; calls_.size() >= most.value) {
    throw Refused(
        refuse(Reason::kNoSlots, "{} calls and streams are in progress, which is {}", most.value, most.cause));
  }
  calls_.insert(&call);
}

void Calls::add_probe(Call& call) {
  const std::scoped_lock lock(mutex_);
  probes_.push_back(&call);
  if (probes_.size() <= std::min(kMostProbes, capacity_.spare_threads / 3)) return;
  probes_.front()->cancel(grpc::RESOURCE_EXHAUSTED, "too many health calls are in progress");
  probes_.pop_front();
}

void Calls::remove(Call& call) {
  const std::scoped_lock lock(mutex_);
  if (calls_.erase(&call) == 0) probes_.remove(&call);
}

void Calls::cancel_upload(Call& call) {
  const std::string message = "this connection's uploads do not fit in " + capacity_.arriving_bytes.cause;
  call.cancel(grpc::RESOURCE_EXHAUSTED, message.c_str());
  metrics_.count(Drop::kUploadOverLimit);
}

void Calls::cancel_unread() {
  const auto now = Call::Clock::now();
  const std::scoped_lock lock(mutex_);
  for (Call* call : calls_) {
    if (call->unread_after_.load() > now) continue;
    call->unread_after_ = Call::Clock::time_point::max();
    call->cancel(grpc::RESOURCE_EXHAUSTED, "the client left a reply unread while others needed its memory");
    metrics_.count(Drop::kUnreadReply);
  }
}

}  // namespace attnd::server
