// Carries a session's calls to the daemon, each once, and brings back their answers in order.
#pragma once

#include <mutex>

#include "attnd/client/channel/lane_channel.h"
#include "attnd/client/channel/rpc.h"
#include "attnd/client/session/call.h"

namespace attnd::client {

// Steps go through the lane if they fit, and otherwise on a stream. Other calls are unary. Nothing orders one of these
// ways against another, so all that is in flight goes one way. Its owner's lock guards it.
class Transport {
 public:
  Transport(std::shared_ptr<Connection> connection, std::shared_ptr<LaneChannel> lane, uint64_t instance);

  size_t in_flight() const { return in_flight_; }
  // False if the call must wait until something has happened.
  bool try_send(Call& call);

  // Waits, without the lock, until something happens or the deadline passes. For one thread at a time.
  void wait(std::unique_lock<std::mutex>& lock, Clock::time_point deadline);
  // Takes the oldest call's reply, if it has come. If this throws the call's failure, no later call is in flight: none
  // of those ran after a Refused, and any may have after an OutcomeUnknown.
  bool try_receive(Message& reply);

  bool has_stream() const { return rpc_ && rpc_->is_stream(); }
  // With nothing in flight.
  void close_stream() { rpc_.reset(); }
  // Lets go of the sockets, and of all that is in flight.
  void disconnect();
  // Gets the lane back after that, if it can. Steps go over gRPC until then.
  void reopen_lane();

 private:
  bool try_receive_from_lane(Message& reply);

  const std::shared_ptr<Connection> connection_;
  const uint64_t instance_;
  const std::string lane_path_;  // empty if it has no lane
  Clock::time_point next_lane_attempt_;

  // They are shared with a thread that waits on them.
  std::shared_ptr<Rpc> rpc_;
  std::shared_ptr<LaneChannel> lane_;

  size_t in_flight_ = 0;
  bool is_by_lane_ = false;
  bool lane_has_news_ = false;
};

}  // namespace attnd::client
