// The memory of requests, from before they are parsed until their replies are sent.
//
// Requests take their turn at the main pool, where one that is larger than all of it runs alone. Small ones have a
// reserve beside it, so that they do not wait for large ones.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <utility>

#include "attnd/server/base/caller.h"

namespace attnd::server {

class MemoryBudget {
 public:
  static constexpr std::chrono::seconds kLongestWait{4};

  // Starts empty, and gives back what it holds when it goes.
  class Share {
   public:
    Share() = default;
    Share(Share&& other) noexcept { *this = std::move(other); }
    Share& operator=(Share&& other) noexcept;
    ~Share();

    uint64_t bytes() const { return bytes_; }
    // Moves that many of its bytes to a new share.
    Share split(uint64_t bytes);

   private:
    friend class MemoryBudget;

    MemoryBudget* budget_ = nullptr;
    uint64_t* pool_ = nullptr;  // the count that has these bytes
    uint64_t bytes_ = 0;
  };

  // `on_shortage` is called, with no lock held, again and again while a request lacks room.
  MemoryBudget(uint64_t bytes, std::function<void()> on_shortage)
      : limit_(bytes), on_shortage_(std::move(on_shortage)) {}
  // Waits until every share is back: gRPC's own threads let go of some.
  ~MemoryBudget();

  // False, with nothing changed, if it would have to wait.
  bool try_resize(Share& share, uint64_t bytes, const Caller& caller);
  // Gives back the share, and waits for one of `bytes`. Meanwhile the request takes `waiting_bytes`, and `on_wait` is
  // called now and then. Throws what that does, or Refused if too much is waiting already or for kLongestWait.
  void wait(Share& share, uint64_t bytes, uint64_t waiting_bytes, const Caller& caller,
            const std::function<void()>& on_wait);

  uint64_t used_bytes() const;

 private:
  struct Waiter {
    uint64_t bytes;
    const Caller* caller;
  };

  bool is_next(std::list<Waiter>::const_iterator place) const;
  bool try_take(Share& share, uint64_t bytes, const Caller& caller, bool is_next);
  void set(Share& share, uint64_t* pool, uint64_t bytes);

  const uint64_t limit_;
  const std::function<void()> on_shortage_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t main_ = 0;
  uint64_t reserve_ = 0;
  std::list<Waiter> waiting_;  // oldest first
};

}  // namespace attnd::server
