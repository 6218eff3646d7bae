// The contract's messages over a lane::Link. A Lane and a session's queue are both built on it.
#pragma once

#include <deque>
#include <exception>

#include "attnd/client/channel/connection.h"
#include "attnd/client/lane/link.h"

namespace attnd::client {

// For one thread at a time, and one more in `wait`. Calls throw Refused or OutcomeUnknown.
class LaneChannel {
 public:
  // Refuses a lane that is not that instance's. `timeout` is for getting the lane.
  LaneChannel(const Connection& connection, std::string path, uint64_t instance, std::chrono::milliseconds timeout);

  const std::string& path() const { return path_; }
  size_t in_flight() const { return kept_.size() + link_.in_flight(); }

  // Whether the empty lane would have room for the step. It is left as it was.
  bool fits(Step& step) const;
  // These two fail if there is no room until a reply has left the lane.
  bool try_send(Step& step);
  std::optional<Lane::Inputs> try_prepare(Step& step, bool has_data);
  void commit() { link_.commit(); }
  // Waits for the oldest reply in the lane, and keeps a copy.
  void make_room();

  // Whether the oldest step in the lane is answered within the limit.
  bool wait(std::chrono::nanoseconds limit);
  Reply receive();
  Lane::Results receive_in_place();

 private:
  struct Kept {
    lane::Outcome outcome;
    Reply reply;
    std::span<const std::byte> results;
    std::exception_ptr failure;
  };

  void take_oldest();
  void keep_next();

  const std::string address_;
  const std::string path_;
  const std::chrono::milliseconds timeout_;
  lane::Link link_;
  std::string message_;
  std::deque<Kept> kept_;
  Kept last_;
  std::exception_ptr failure_;  // the last, which skipped steps share
};

}  // namespace attnd::client
