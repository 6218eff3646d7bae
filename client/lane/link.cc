#include "attnd/client/lane/link.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace attnd::lane {

Link::Link(const std::string& path, std::chrono::nanoseconds timeout)
    : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  require(socket_.get() >= 0, "make a socket");
  const int64_t microseconds = std::max<int64_t>(timeout.count() / 1000, 1);
  const timeval limit{microseconds / 1'000'000, microseconds % 1'000'000};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    setsockopt(socket_.get(), SOL_SOCKET, option, &limit, sizeof limit);
  const sockaddr_un address = unix_address(path);
  require(connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
          "connect to " + path);
  const auto [memory, bytes] = receive_welcome(socket_);
  if (bytes == 0) throw AllTaken("the daemon has no lane to spare: see its --max-lanes, and its log");
  mapping_.emplace(memory, bytes);
  std::memcpy(&instance_, mapping_->space().data(), sizeof instance_);
}

// Closing alone would leave the lane taken for as long as a forked child has the socket too.
Link::~Link() { shutdown(socket_.get(), SHUT_RDWR); }

bool Link::fits(uint64_t message_bytes, uint64_t input_bytes, uint64_t result_bytes) const {
  return aligned(message_bytes) + aligned(input_bytes) + aligned(result_bytes) <= space_bytes();
}

// The space is a ring, whose steps each lie in one piece. An empty one starts over, to stay in the caches.
std::optional<uint64_t> Link::find_room(uint64_t bytes) const {
  if (in_flight_.empty()) return bytes <= space_bytes() ? std::optional<uint64_t>(0) : std::nullopt;
  if (in_flight_.size() == kSlots) return std::nullopt;
  const uint64_t oldest = in_flight_.front().message.offset;
  const uint64_t end = in_flight_.back().results.offset + in_flight_.back().results.bytes;
  const bool has_wrapped = in_flight_.back().message.offset < oldest;
  if (end + bytes <= (has_wrapped ? oldest : space_bytes())) return end;
  return !has_wrapped && bytes <= oldest ? std::optional<uint64_t>(0) : std::nullopt;
}

std::optional<std::span<std::byte>> Link::prepare(std::string_view message, uint64_t input_bytes,
                                                  uint64_t result_bytes) {
  prepared_.reset();
  const std::optional<uint64_t> start =
      find_room(aligned(message.size()) + aligned(input_bytes) + aligned(result_bytes));
  if (!start) return std::nullopt;
  const uint64_t inputs = *start + aligned(message.size());
  prepared_ = {{*start, message.size()}, {inputs, input_bytes}, {inputs + aligned(input_bytes), aligned(result_bytes)}};
  message.copy(reinterpret_cast<char*>(mapping_->space().data() + *start), message.size());
  return mapping_->space().subspan(inputs, input_bytes);
}

void Link::commit() {
  if (!prepared_) throw std::logic_error("commit with no step prepared");
  prepared_->refusals = refusals_;
  const uint64_t number = received_ + in_flight_.size();
  mapping_->header().requests[number % kSlots] = in_flight_.emplace_back(*std::exchange(prepared_, std::nullopt));
  mapping_->header().requested.ring(number + 1, socket_.get());
}

bool Link::wait(std::chrono::nanoseconds limit) {
  const Heard heard = mapping_->header().answered.listen(received_, socket_.get(), limit);
  if (heard == Heard::kHangUp) {
    throw std::system_error(ECONNRESET, std::generic_category(), "the daemon closed the lane");
  }
  return heard == Heard::kRing;
}

Link::Reply Link::receive() {
  const Answer& answer = mapping_->header().answers[received_++ % kSlots];
  const Extent results = in_flight_.front().results;
  in_flight_.pop_front();
  return Reply{answer.outcome,
               answer.status,
               {answer.reason, strnlen(answer.reason, sizeof answer.reason)},
               {answer.note, std::min<size_t>(answer.note_bytes, sizeof answer.note)},
               mapping_->space().subspan(results.offset, results.bytes)};
}

}  // namespace attnd::lane
