// The client's end of a lane, in bytes. The C++ and the Python client put the contract's messages on it.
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
  // It lies in the lane, and lasts until the next `send` or `prepare`.
  struct Reply {
    Outcome outcome;
    uint32_t status;
    std::string_view reason;
    std::string_view note;
    std::span<const std::byte> results;
  };

  // Throws AllTaken if the daemon has no lane to spare.
  Link(const std::string& path, std::chrono::nanoseconds timeout);

  // Whether an empty lane has room for a step. Each input starts at the next aligned offset.
  bool fits(uint64_t message_bytes, uint64_t input_bytes, uint64_t result_bytes) const;
  // False if there is no room until a reply has been received.
  bool send(std::string_view message, std::span<const std::string_view> inputs, uint64_t result_bytes);
  // The same in two halves, between which the caller writes the inputs to the bytes that the first returns.
  std::optional<std::span<std::byte>> prepare(std::string_view message, uint64_t input_bytes, uint64_t result_bytes);
  void commit();
  // The reply to the oldest step in flight, if it comes within the limit.
  std::optional<Reply> receive(std::chrono::nanoseconds limit);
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
  uint64_t received_ = 0;
  uint64_t refusals_ = 0;
};

}  // namespace attnd::lane
