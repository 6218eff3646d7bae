// A stream runs on gRPC's asynchronous API in its caller's thread. With the blocking API, a send that waits for the
// daemon to read could not take the replies that the daemon is waiting to write.
#include <deque>
#include <stdexcept>
#include <utility>

#include "attnd/client/client.h"
#include "attnd/client/connection.h"

namespace attnd::client {

class Stream::Call {
 public:
  Call(std::shared_ptr<Connection> connection, uint64_t handle)
      : connection_(std::move(connection)),
        handle_(handle),
        rpc_(connection_->stub.AsyncStreamAppendAttend(connection_->authorise(context_), &queue_, &writing_)) {
    await([&] { return !writing_; });
    rpc_->Read(&incoming_, &reading_);
  }

  ~Call() {
    context_.TryCancel();
    await([&] { return !running_; });
    queue_.Shutdown();
  }

  void send(Step& step) {
    if (closed_) throw std::logic_error("send on a finished stream");
    ++in_flight_;
    if (!reading_) return;
    step.set_handle(handle_);
    writing_ = true;
    rpc_->Write(step, &writing_);
    await([&] { return !writing_; });
  }

  Reply receive() {
    if (in_flight_ == 0) throw std::logic_error("receive with no step in flight");
    --in_flight_;
    await([&] { return !replies_.empty() || !running_; });
    if (replies_.empty()) {
      check_status();
      throw OutcomeUnknown(grpc::INTERNAL, "the stream ended without a reply to every step");
    }
    Reply reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

  size_t in_flight() const { return in_flight_; }

  void finish() {
    if (!std::exchange(closed_, true) && reading_) {
      writing_ = true;
      rpc_->WritesDone(&writing_);
    }
    await([&] { return !writing_ && !running_; });
    replies_.clear();
    in_flight_ = 0;
    check_status();
  }

 private:
  // Handles completions until `done`. A timeout cancels the call, which completes everything that it has started.
  template <typename Done>
  void await(Done done) {
    while (!done()) {
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, connection_->deadline()) != grpc::CompletionQueue::GOT_EVENT) {
        timed_out_ = true;
        context_.TryCancel();
      } else if (tag != &reading_) {
        *static_cast<bool*>(tag) = false;
      } else if (ok) {
        replies_.push_back(std::move(incoming_));
        rpc_->Read(&incoming_, &reading_);
      } else {
        reading_ = false;
        rpc_->Finish(&status_, &running_);
      }
    }
  }

  void check_status() const {
    if (timed_out_) throw OutcomeUnknown(grpc::DEADLINE_EXCEEDED, "the stream made no progress within the timeout");
    throw_on_error(status_, context_);
  }

  // Each of these is true until an operation completes, and its address is that operation's tag.
  bool writing_ = true;  // the call's start, a step or the half-close
  bool reading_ = true;  // the last read
  bool running_ = true;  // the status

  std::shared_ptr<Connection> connection_;
  uint64_t handle_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Step, Reply>> rpc_;
  Reply incoming_;
  std::deque<Reply> replies_;
  grpc::Status status_;
  size_t in_flight_ = 0;
  bool closed_ = false;
  bool timed_out_ = false;
};

Stream::Stream(std::shared_ptr<Connection> connection, uint64_t handle)
    : call_(std::make_unique<Call>(std::move(connection), handle)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

void Stream::send(Step& step) { call_->send(step); }
Reply Stream::receive() { return call_->receive(); }
size_t Stream::in_flight() const { return call_->in_flight(); }
void Stream::finish() { call_->finish(); }

}  // namespace attnd::client
