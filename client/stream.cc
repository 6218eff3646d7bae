// A Stream runs in its caller's thread.
#include <stdexcept>
#include <utility>

#include "attnd/client/channel/rpc.h"
#include "attnd/client/client.h"

namespace attnd::client {

class Stream::Call {
 public:
  Call(Session session, std::shared_ptr<Connection> connection)
      : session_(std::move(session)), connection_(std::move(connection)), rpc_(std::in_place, *connection_) {
    await_write();
  }

  void send(Step& step) {
    if (is_finished_) throw std::logic_error("send on a finished stream");
    ++in_flight_;
    step.set_handle(session_.handle());
    write(&step);
  }

  Reply receive() {
    if (in_flight_ == 0) throw std::logic_error("receive with no step in flight");
    --in_flight_;
    Reply reply;
    bool has_come = false;
    await([&] { return (has_come = rpc_->read(reply)) || rpc_->is_over(); });
    if (!has_come) throw_failure();
    return reply;
  }

  size_t in_flight() const { return in_flight_; }

  void finish() {
    if (!std::exchange(is_finished_, true)) write(nullptr);
    await([&] { return rpc_->is_over(); });
    in_flight_ = 0;
    if (!rpc_ || rpc_->has_failed()) throw_failure();
  }

 private:
  // A timeout cancels the call.
  void await(auto done) {
    connection_->check_not_inherited();
    while (rpc_ && !done()) {
      const std::optional<Rpc::Event> event = rpc_->wait(time_after(connection_->timeout()));
      event ? rpc_->handle(event) : rpc_.reset();
    }
  }

  void await_write() {
    await([&] { return rpc_->can_write() || rpc_->is_over(); });
  }

  void write(const Step* step) {
    await_write();
    if (rpc_ && rpc_->can_write()) rpc_->write(step);
    if (step != nullptr) await_write();
  }

  [[noreturn]] void throw_failure() const {
    if (!rpc_) throw timed_out(connection_->address());
    rpc_->throw_failure();
  }

  const Session session_;  // for its lease
  const std::shared_ptr<Connection> connection_;
  std::optional<Rpc> rpc_;
  size_t in_flight_ = 0;
  bool is_finished_ = false;
};

Stream::Stream(const Session& session, std::shared_ptr<Connection> connection)
    : call_(std::make_unique<Call>(session, std::move(connection))) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

void Stream::send(Step& step) { call_->send(step); }
Reply Stream::receive() { return call_->receive(); }
size_t Stream::in_flight() const { return call_->in_flight(); }
void Stream::finish() { call_->finish(); }

}  // namespace attnd::client
