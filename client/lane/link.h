// The client's end of a lane, in bytes. A LaneChannel puts the contract's messages on it.
#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "attnd/proto/lane/posix.h"

namespace attnd::lane {

struct AllTaken : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For one thread at a time. A daemon that is not there, or has gone, is a std::system_error.
class Link {
 public:
  // It lies in the lane, and lasts until the next `prepare`.
  struct Reply {
    Outcome outcome;
    uint32_t status;
    std::string_view reason;
    std::string_view note;
    std::span<const std::byte> results;
  };

  // Throws AllTaken if the daemon has no lane to spare.
  Link(const std::string& path, std::chrono::nanoseconds timeout);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  // As in DescribeResponse.
  uint64_t instance() const { return instance_; }

  // Whether an empty lane has room for a step. Each input starts at the next aligned offset.
  bool fits(uint64_t message_bytes, uint64_t input_bytes, uint64_t result_bytes) const;
  // Returns where to write the inputs before `commit`, or nothing if there is no room until a reply has been received.
  std::optional<std::span<std::byte>> prepare(std::string_view message, uint64_t input_bytes, uint64_t result_bytes);
  void commit();
  // Whether the oldest step in flight is answered within the limit. Another thread may prepare and commit meanwhile.
  bool wait(std::chrono::nanoseconds limit);
  // That answer.
  Reply receive();
  // After a refusal: steps sent from now on run again.
  void resume() { ++refusals_; }

  size_t in_flight() const { return in_flight_.size(); }
  uint64_t space_bytes() const { return mapping_->space().size(); }

 private:
  std::optional<uint64_t> find_room(uint64_t bytes) const;

  FileDescriptor socket_;
  std::optional<Mapping> mapping_;
  std::deque<Request> in_flight_;
  std::optional<Request> prepared_;
  uint64_t instance_ = 0;
  uint64_t received_ = 0;
  uint64_t refusals_ = 0;
};

}  // namespace attnd::lane
