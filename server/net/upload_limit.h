// Requests that are not yet parsed: how many bytes they hold, and which to cancel when that is too many.
//
// gRPC does not say how much of a request has come, and when its own quota is full it cancels any call at all. So
// this goes by connections: what one has received, less the requests that it has handed over, is still arriving.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "attnd/server/net/socket_reads.h"

namespace attnd::server {

class UploadLimit {
 public:
  // A call's side of this.
  class Reader {
   public:
    // `cancel` is called from another thread, only between `begin` and `end`, and must not wait for either.
    Reader(UploadLimit& uploads, Peer peer, std::function<void()> cancel);
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader() { free(); }

    // Around the wait for a request.
    void begin();
    void end(uint64_t request_bytes);
    // The request's bytes are gone.
    void free() { uploads_.unparsed_ -= std::exchange(held_, 0); }

   private:
    friend class UploadLimit;

    UploadLimit& uploads_;
    const Peer peer_;
    const std::function<void()> cancel_;
    uint64_t began_at_ = 0;  // by its connection's `received`
    uint64_t held_ = 0;
    uint64_t allowance_ = 0;  // what its next request may well take
  };

  explicit UploadLimit(uint64_t limit) : limit_(limit) {}

  uint64_t bytes();

  // Takes what has come since the last time. Past the limit, the connections with the most lose their long uploads.
  // A stream of ordinary steps is let off what such a step takes.
  void account(const Received& received);

 private:
  struct Connection {
    void add(uint64_t bytes);
    void cancel_long_uploads();
    int64_t excess() const;

    std::list<Reader*> waiting;  // oldest first
    uint64_t received = 0;
    uint64_t latest = 0;       // of those, since the account before
    uint64_t handed_over = 0;  // since the last account
    uint64_t arriving = 0;
  };

  const uint64_t limit_;
  std::atomic<uint64_t> unparsed_ = 0;  // whole requests

  std::mutex mutex_;
  std::map<Peer, Connection> connections_;
};

}  // namespace attnd::server
