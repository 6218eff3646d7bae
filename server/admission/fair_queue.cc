#include "attnd/server/admission/fair_queue.h"

#include <algorithm>

#include "attnd/common/on_exit.h"
#include "attnd/server/base/caller.h"

namespace attnd::server {

void FairQueue::take(Handle handle, std::chrono::nanoseconds cost, const std::function<void()>& on_wait,
                     const std::function<std::optional<uint64_t>()>& begin) {
  Lock lock(mutex_);
  if (!waiters_.empty() || !has_room()) wait(lock, handle, cost, on_wait);
  backlog_ += cost;
  lock.unlock();

  std::optional<uint64_t> number;
  const OnExit record([&] {
    lock.lock();
    if (number) {
      running_.emplace(*number, cost);
    } else {
      backlog_ -= cost;
    }
    wake_first();
  });
  number = begin();
}

size_t FairQueue::waiting() const {
  const std::scoped_lock lock(mutex_);
  return waiters_.size();
}

bool FairQueue::has_room() {
  while (!running_.empty() && running_.begin()->first <= engine_.finished()) {
    backlog_ -= running_.extract(running_.begin()).mapped();
  }
  return backlog_ < kHorizon;
}

void FairQueue::wait(Lock& lock, Handle handle, std::chrono::nanoseconds cost, const std::function<void()>& on_wait) {
  const auto unlocked = [&](const auto& action) {
    lock.unlock();
    const OnExit relock([&] { lock.lock(); });
    action();
  };
  unlocked(on_wait);

  if (waiters_.empty()) clock_ = {};
  std::chrono::nanoseconds start = clock_;
  for (const auto& [finish, other] : waiters_) {
    if (other->handle == handle) start = std::max(start, finish);
  }
  Waiter waiter{handle};
  const auto place = waiters_.emplace(start + cost, &waiter);
  const OnExit leave([&] {
    waiters_.erase(place);
    wake_first();
  });

  while (place != waiters_.begin() || !has_room()) {
    if (place == waiters_.begin() && !running_.empty()) {
      unlocked([&, oldest = running_.begin()->first] { engine_.wait_for(oldest, kCallerCheckInterval); });
    } else {
      waiter.woken.wait_for(lock, kCallerCheckInterval);
    }
    unlocked(on_wait);
  }
  clock_ += cost / static_cast<int64_t>(waiters_.size());
}

void FairQueue::wake_first() {
  if (!waiters_.empty()) waiters_.begin()->second->woken.notify_one();
}

}  // namespace attnd::server
