#include "attnd/server/uploads.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace attnd::server {
namespace {

// A connection also receives headers, TLS records and pings. It is forgiven this much for each request, and for each
// account, besides a share of each request's size.
constexpr uint64_t kFramingBytes = 1024;
constexpr uint64_t kFramingShare = 64;
// One with less than this arriving is no cause of a shortage.
constexpr uint64_t kHarmlessBytes = 1 << 20;

uint64_t less_by(uint64_t bytes, uint64_t less) { return bytes - std::min(bytes, less); }

}  // namespace

Uploads::Reader::Reader(Uploads& uploads, Port port, std::function<void()> cancel)
    : uploads_(uploads), port_(port), cancel_(std::move(cancel)) {}

void Uploads::Reader::begin() {
  free();
  const std::scoped_lock lock(uploads_.mutex_);
  Connection& connection = uploads_.connections_[port_];
  connection.waiting.push_back(this);
  began_at_ = connection.received;
}

void Uploads::Reader::end(uint64_t request_bytes) {
  const std::scoped_lock lock(uploads_.mutex_);
  Connection& connection = uploads_.connections_[port_];
  connection.waiting.remove(this);
  connection.handed_over += request_bytes + request_bytes / kFramingShare + kFramingBytes;
  uploads_.unparsed_ += held_ = request_bytes;
}

uint64_t Uploads::bytes() {
  const std::scoped_lock lock(mutex_);
  uint64_t all = unparsed_;
  for (const auto& [port, connection] : connections_) all += less_by(connection.arriving, connection.handed_over);
  return all;
}

void Uploads::account(const Received& received) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(connections_, [](const auto& entry) { return entry.second.waiting.empty(); });
  std::vector<Connection*> uploading;
  for (auto& [port, connection] : connections_) {
    const auto found = received.find(port);
    connection.add(found == received.end() ? 0 : found->second);
    if (connection.arriving >= kHarmlessBytes) uploading.push_back(&connection);
  }

  std::ranges::sort(uploading, {}, &Connection::arriving);
  uint64_t room = less_by(limit_, unparsed_);
  for (Connection* connection : uploading) {
    if (connection->arriving > room) connection->cancel_long_uploads();
    room = less_by(room, connection->arriving);
  }
}

// What came before the oldest wait began has been handed over, or was dropped with its call.
void Uploads::Connection::add(uint64_t bytes) {
  received += latest = bytes;
  arriving = less_by(arriving + bytes, std::exchange(handed_over, 0) + kFramingBytes);
  arriving = std::min(arriving, received - waiting.front()->began_at_);
}

// Which call has the bytes is not known, but one that has not waited through half of them has less than half. The
// latest bytes do not count for that, as a call may have begun to wait after they came.
void Uploads::Connection::cancel_long_uploads() {
  while (!waiting.empty() && received - latest - waiting.front()->began_at_ >= arriving / 2) {
    waiting.front()->cancel_();
    waiting.pop_front();
  }
}

}  // namespace attnd::server
