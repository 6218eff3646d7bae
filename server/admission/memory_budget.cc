#include "attnd/server/admission/memory_budget.h"

#include <algorithm>

#include "attnd/common/on_exit.h"
#include "attnd/runtime/refuse.h"
#include "attnd/server/base/status.h"

namespace attnd::server {

MemoryBudget::Share& MemoryBudget::Share::operator=(Share&& other) noexcept {
  std::swap(budget_, other.budget_);
  std::swap(pool_, other.pool_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

MemoryBudget::Share::~Share() {
  if (bytes_ == 0) return;
  const std::scoped_lock lock(budget_->mutex_);
  budget_->set(*this, pool_, 0);
}

MemoryBudget::Share MemoryBudget::Share::split(uint64_t bytes) {
  Share part;
  part.budget_ = budget_;
  part.pool_ = pool_;
  part.bytes_ = bytes;
  bytes_ -= bytes;
  return part;
}

MemoryBudget::~MemoryBudget() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return main_ + reserve_ == 0; });
}

bool MemoryBudget::try_resize(Share& share, uint64_t bytes, const Caller& caller) {
  const std::scoped_lock lock(mutex_);
  if (bytes > share.bytes_) return try_take(share, bytes, caller, share.pool_ == &main_ || is_next(waiting_.end()));
  if (bytes < share.bytes_) set(share, share.pool_, bytes);
  return true;
}

void MemoryBudget::wait(Share& share, uint64_t bytes, uint64_t waiting_bytes, const Caller& caller,
                        const std::function<void()>& on_wait) {
  const auto no_room = [&] {
    return Refused(refuse(Reason::kNoSlots,
                          "the call needs {} bytes, but others hold {} of the {} of --max-queued-bytes, and {} wait",
                          bytes, main_, limit_, waiting_.size()));
  };
  share = {};
  on_shortage_();
  std::unique_lock lock(mutex_);
  uint64_t all_waiting = waiting_bytes;
  for (const Waiter& other : waiting_) all_waiting += other.bytes;
  if (!waiting_.empty() && all_waiting > limit_ / 2) throw no_room();
  const auto place = waiting_.insert(waiting_.end(), {waiting_bytes, &caller});
  const OnExit leave([&] {
    waiting_.erase(place);
    changed_.notify_all();
  });

  auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (!try_take(share, bytes, caller, is_next(place))) {
    if (std::chrono::steady_clock::now() > deadline) throw no_room();
    changed_.wait_for(lock, kCallerCheckInterval);
    lock.unlock();
    const OnExit relock([&] { lock.lock(); });
    on_shortage_();
    on_wait();
    if (caller.is_owed_replies) deadline = std::chrono::steady_clock::now() + kLongestWait;  // it is merely held back
  }
}

// A caller that is owed replies can make its own wait as long as it likes, so nobody has to wait behind it.
bool MemoryBudget::is_next(std::list<Waiter>::const_iterator place) const {
  return std::all_of(waiting_.begin(), place, [](const Waiter& other) { return other.caller->is_owed_replies.load(); });
}

uint64_t MemoryBudget::used_bytes() const {
  const std::scoped_lock lock(mutex_);
  return main_ + reserve_;
}

// A request gets at most an eighth of what is left of the reserve, so there is nearly always room for a smaller one.
// Half of it is kept for callers that have nothing else in flight.
bool MemoryBudget::try_take(Share& share, uint64_t bytes, const Caller& caller, bool is_next) {
  const auto others_in = [&](const uint64_t& pool) { return pool - (share.pool_ == &pool ? share.bytes_ : 0); };
  if (others_in(reserve_) + 8 * bytes <= limit_ / (caller.is_owed_replies ? 8 : 4)) {
    set(share, &reserve_, bytes);
  } else if (is_next && (others_in(main_) == 0 || others_in(main_) + bytes <= limit_)) {
    set(share, &main_, bytes);
  } else {
    return false;
  }
  return true;
}

void MemoryBudget::set(Share& share, uint64_t* pool, uint64_t bytes) {
  if (share.bytes_ > 0) {
    *share.pool_ -= share.bytes_;
    if (share.pool_ == &main_ || reserve_ == 0) changed_.notify_all();
  }
  *pool += bytes;
  share.budget_ = this;
  share.pool_ = pool;
  share.bytes_ = bytes;
}

}  // namespace attnd::server
