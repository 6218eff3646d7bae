// One gRPC call, none of whose methods blocks but `wait`. With gRPC's blocking API, a send that waits for the daemon to
// read could not take the replies that the daemon is waiting to write, and no wait could be interrupted.
#pragma once

#include <memory>
#include <optional>

#include "attnd/client/channel/connection.h"

namespace attnd::client {

OutcomeUnknown timed_out(const std::string& address);

// One thread at a time may be in `wait`, and one in any other method. Destroying it cancels the call.
class Rpc {
 public:
  struct Event {
    void* operation;
    bool succeeded;
  };

  // A unary call, of the method that takes this request.
  Rpc(Connection& connection, const Message& request);
  // A call of that method, which streams one way or both.
  explicit Rpc(Connection& connection, const char* method = "StreamAppendAttend");
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;
  ~Rpc();

  // The call moves on only when the events that `wait` gives are handled.
  std::optional<Event> wait(Clock::time_point deadline);
  void handle(std::optional<Event> event);

  bool is_stream() const;
  bool can_write() const;
  // With no request, it ends the stream.
  void write(const Message* request);
  // False if there is no reply to take.
  bool read(Message& reply);

  bool is_over() const;
  bool has_failed() const;
  // For a call that is over, and lacks a reply.
  [[noreturn]] void throw_failure() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace attnd::client
