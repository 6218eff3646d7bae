#include "attnd/server/net/upload_limit.h"

#include <algorithm>
#include <utility>

namespace attnd::server {
namespace {

// A connection also receives headers, TLS records and pings. It is forgiven this much for each request, and for each
// account, besides a share of each request's size.
constexpr uint64_t kFramingBytes = 1024;
constexpr uint64_t kFramingShare = 64;
// One with less than this arriving is no cause of a shortage.
constexpr uint64_t kHarmlessBytes = 1 << 20;
// Among hundreds of uploads each is cancelled after a few MiB, so by size alone a scheduler's next step would be too.
// A stream whose latest request was at most this is let off as much, and the size of its largest.
constexpr uint64_t kOrdinaryStepBytes = 32 << 20;
// Whole requests and harmless connections cannot be cancelled, but leave the others at least this share of the limit.
constexpr uint64_t kLeastShare = 8;

uint64_t less_by(uint64_t bytes, uint64_t less) { return bytes - std::min(bytes, less); }

}  // namespace

UploadLimit::Reader::Reader(UploadLimit& uploads, Peer peer, std::function<void()> cancel)
    : uploads_(uploads), peer_(std::move(peer)), cancel_(std::move(cancel)) {}

void UploadLimit::Reader::begin() {
  free();
  const std::scoped_lock lock(uploads_.mutex_);
  Connection& connection = uploads_.connections_[peer_];
  connection.waiting.push_back(this);
  began_at_ = connection.received;
}

void UploadLimit::Reader::end(uint64_t request_bytes) {
  const std::scoped_lock lock(uploads_.mutex_);
  Connection& connection = uploads_.connections_[peer_];
  connection.waiting.remove(this);
  connection.handed_over += request_bytes + request_bytes / kFramingShare + kFramingBytes;
  uploads_.unparsed_ += held_ = request_bytes;
  allowance_ = request_bytes > kOrdinaryStepBytes ? 0 : std::max(allowance_, kOrdinaryStepBytes + request_bytes);
}

uint64_t UploadLimit::bytes() {
  const std::scoped_lock lock(mutex_);
  uint64_t all = unparsed_;
  for (const auto& [peer, connection] : connections_) all += less_by(connection.arriving, connection.handed_over);
  return all;
}

void UploadLimit::account(const Received& received) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(connections_, [](const auto& entry) { return entry.second.waiting.empty(); });
  uint64_t room = less_by(limit_, unparsed_);
  std::multimap<int64_t, Connection*> by_excess;
  for (auto& [peer, connection] : connections_) {
    const auto found = received.find(peer);
    connection.add(found == received.end() ? 0 : found->second);
    if (connection.arriving < kHarmlessBytes) {
      room = less_by(room, connection.arriving);
    } else {
      by_excess.emplace(connection.excess(), &connection);
    }
  }

  room = std::max(room, limit_ / kLeastShare);
  for (const auto& [excess, connection] : by_excess) {
    if (connection->arriving > room) {
      connection->cancel_long_uploads();
    } else {
      room -= connection->arriving;
    }
  }
}

int64_t UploadLimit::Connection::excess() const {
  const Reader* most_allowed = std::ranges::max(waiting, {}, &Reader::allowance_);
  return static_cast<int64_t>(arriving - most_allowed->allowance_);
}

// What came before the oldest wait began has been handed over, or was dropped with its call.
void UploadLimit::Connection::add(uint64_t bytes) {
  received += latest = bytes;
  arriving = less_by(arriving + bytes, std::exchange(handed_over, 0) + kFramingBytes);
  arriving = std::min(arriving, received - waiting.front()->began_at_);
}

// Which call has the bytes is not known, but one that has not waited through half of them has less than half. The
// latest bytes do not count for that, as a call may have begun to wait after they came.
void UploadLimit::Connection::cancel_long_uploads() {
  while (!waiting.empty() && received - latest - waiting.front()->began_at_ >= arriving / 2) {
    waiting.front()->cancel_();
    waiting.pop_front();
  }
}

}  // namespace attnd::server
