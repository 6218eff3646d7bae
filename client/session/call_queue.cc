#include "attnd/client/session/call_queue.h"

#include <grpcpp/support/status_code_enum.h>

#include <algorithm>
#include <ranges>
#include <thread>

namespace attnd::client {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostInFlight = 32;  // half of the calls that a daemon remembers
// How often a call is sent to a daemon that answers everything else. One that outlasts its timeout always will.
constexpr int kAttempts = 5;
constexpr auto kFirstPause = 10ms;
constexpr auto kLongestPause = 500ms;
constexpr auto kLeastRecoveryTimeout = 1s;
// An open stream takes one of the daemon's --max-calls, so it is kept only while steps follow each other closely.
constexpr auto kStreamLinger = 20ms;
constexpr auto kBackgroundLinger = 1s;

}  // namespace

CallQueue::CallQueue(std::shared_ptr<Connection> connection, uint64_t handle, const v1::DescribeResponse& daemon,
                     std::shared_ptr<LaneChannel> lane)
    : connection_(std::move(connection)),
      handle_(handle),
      layers_(daemon),
      has_scheduler_pages_(daemon.cache().scheduler_pages() > 0),
      timeout_(connection_->timeout()),
      reconnect_timeout_(connection_->reconnect_timeout()),
      transport_(connection_, std::move(lane), daemon.instance()) {}

CallQueue::Lock CallQueue::lock() const {
  connection_->check_not_inherited();
  return Lock(mutex_);
}

void CallQueue::add(const CallPtr& call, bool will_wait) {
  const Lock held = lock();
  if (ending_) std::rethrow_exception(ending_);
  if (!has_work()) progress_at_ = Clock::now();
  call->place = next_place_++;
  calls_.push_back(call);
  send_calls();
  if (!will_wait && waiters_ == 0) start_background();
}

bool CallQueue::wait(Call& call, Clock::time_point deadline) {
  const auto wait_until = [&](Clock::time_point end) {
    Lock held = lock();
    ++waiters_;
    while (!call.is_done && Clock::now() < end) {
      is_driven_ ? static_cast<void>(answered_.wait_until(held, end)) : drive(held, end);
    }
    // Another waiter takes over. With none, the background does, and closes a stream that is left idle.
    if (--waiters_ > 0) {
      answered_.notify_all();
    } else if (has_work() || (transport_.has_stream() && !background_sees_stream_)) {
      start_background();
    }
    return call.is_done;
  };
  try {
    return Interruptible::wait(deadline, wait_until);
  } catch (...) {
    abandon(call);
    throw;
  }
}

void CallQueue::abandon(Call& call) {
  const Lock held = lock();
  report(call);
  if (waiters_ == 0 && has_work()) start_background();
}

void CallQueue::throw_if_failed(Call& call) {
  if (!call.failure) return;
  const Lock held = lock();
  report(call);
  std::rethrow_exception(call.failure);
}

// The steps that are queued from now on do not count on this one.
void CallQueue::report(Call& call) {
  if (call.kind != Call::Kind::kStep || call.known_at != FailedAppends::kNever) return;
  call.known_at = next_place_;
  if (call.failure)
    failed_appends_.report(*call.footprint.layer, call.footprint.sequences, calls_.empty() ? 0 : next_place_);
}

void CallQueue::hurry(std::chrono::milliseconds timeout) {
  const Lock held = lock();
  timeout_ = std::min(timeout_, timeout);
  reconnect_timeout_ = {};
  if (!has_work()) return;
  const OutcomeUnknown cause(grpc::CANCELLED, "it was closed before the call was answered", connection_->address());
  on_loss(cause);
}

void CallQueue::end(const std::string& cause) {
  const Lock held = lock();
  if (ending_) return;
  ending_ = std::make_exception_ptr(Refused(grpc::ABORTED, "stale-handle", cause, connection_->address()));
  transport_.disconnect();
  while (!calls_.empty()) finish_oldest(ending_);
  given_up_.clear();
  needs_background_.notify_one();
}

bool CallQueue::has_seen_draining() const {
  const Lock held = lock();
  return has_seen_draining_;
}

// Driving

// Once the daemon has been given up on, calls that nobody waits for are left until there is another.
bool CallQueue::has_work() const {
  if (calls_.empty()) return false;
  return !recovery_ || give_up_at_ || !std::ranges::all_of(calls_, [](const CallPtr& call) { return call->is_owed; });
}

void CallQueue::drive(Lock& lock, Clock::time_point deadline) {
  is_driven_ = true;
  send_calls();
  if (recovery_ && transport_.in_flight() == 0) {
    answered_.wait_until(lock, std::min(deadline, retry_at_));
  } else if (has_work()) {
    transport_.wait(lock, deadline);
    receive_answers();
    if (!recovery_ && !ending_ && transport_.in_flight() == 0) transport_.reopen_lane();
  }
  send_calls();
  is_driven_ = false;
}

void CallQueue::start_background() {
  background_sees_stream_ = transport_.has_stream();
  if (has_background_) return needs_background_.notify_one();
  std::thread([queue = shared_from_this()] { queue->drive_in_background(); }).detach();
  has_background_ = true;
}

void CallQueue::drive_in_background() {
  Lock held = lock();
  while (!ending_) {
    if (has_work() && waiters_ == 0 && !is_driven_) {
      drive(held, Clock::now() + kSlice);
      if (waiters_ > 0) answered_.notify_all();
      continue;
    }
    const auto idle_for = has_work() || is_driven_ ? 0ns : Clock::now() - progress_at_;
    if (idle_for >= kStreamLinger && transport_.has_stream()) transport_.close_stream();
    if (idle_for >= kBackgroundLinger) break;
    background_sees_stream_ = transport_.has_stream();
    needs_background_.wait_for(held, background_sees_stream_ ? kStreamLinger : kBackgroundLinger);
  }
  has_background_ = background_sees_stream_ = false;
}

// Sending

void CallQueue::send_calls() {
  if (recovery_) {
    if (transport_.in_flight() > 0 || !has_work() || Clock::now() < retry_at_) return;
    if (!give_up_at_) give_up_at_ = time_after(reconnect_timeout_);
    recovery_->set_number(*recovery_->request, last_number_);
    transport_.try_send(*recovery_);
    progress_at_ = Clock::now();
    return;
  }
  while (transport_.in_flight() < std::min(calls_.size(), kMostInFlight)) {
    Call& call = *calls_[transport_.in_flight()];
    const bool is_oldest = transport_.in_flight() == 0;
    if (!is_oldest && !may_follow_those_in_flight(call)) return;
    const bool is_dropped = call.only_if && call.only_if->was_accepted != true;
    if (const std::exception_ptr refusal = call.was_accepted ? nullptr : own_refusal(call); refusal || is_dropped) {
      if (!is_oldest) return;
      finish_oldest(refusal);
      continue;
    }
    const uint64_t number = call.was_accepted ? call.number : last_number_ + 1;
    if (call.set_number != nullptr) call.set_number(*call.request, number);
    if (!transport_.try_send(call)) return;
    last_number_ = std::max(last_number_, call.number = number);
  }
}

// Any of those may have to be repeated, and its results computed again from the cache. So a call that is not a step
// follows none: it may drop their tokens, or swap them out.
bool CallQueue::may_follow_those_in_flight(const Call& call) const {
  if (call.step == nullptr) return false;
  if (call.at_end.size() == call.footprint.sequences.size() && !call.frees_pages(layers_)) return true;
  return std::none_of(calls_.begin(), calls_.begin() + static_cast<ptrdiff_t>(transport_.in_flight()),
                      [&](const CallPtr& earlier) { return call.spoils(*earlier, layers_, has_scheduler_pages_); });
}

// Makes the call into the repeat of one that was given up, if it is the same.
bool CallQueue::claim_given_up(Call& call) {
  const auto found = std::ranges::find_if(given_up_, [&](const CallPtr& other) { return call.is_same_as(*other); });
  if (found == given_up_.end()) return false;
  call.number = (*found)->number;
  call.was_accepted = true;
  given_up_.erase(found);
  return true;
}

// For a row with no position, which the daemon would put where its caller does not expect it.
std::exception_ptr CallQueue::own_refusal(Call& call) {
  const auto refusal = [&](uint64_t sequence, const char* cause) {
    const std::string text =
        "a row has no position, but an earlier step on sequence " + std::to_string(sequence) + cause;
    return std::make_exception_ptr(Refused(grpc::FAILED_PRECONDITION, "bad-position", text, connection_->address()));
  };
  if (const auto sequence = failed_appends_.find(call.footprint.layer.value_or(0), call.at_end, call.place)) {
    return refusal(*sequence, " has failed: send that one again first");
  }
  if (claim_given_up(call)) return nullptr;
  for (const CallPtr& other : given_up_) {
    if (other->footprint.layer != call.footprint.layer) continue;
    const auto shared = std::ranges::find_first_of(call.at_end, other->guarded);
    if (shared != call.at_end.end()) return refusal(*shared, " took effect unanswered: repeat it, or give a position");
  }
  return nullptr;
}

// Answers

void CallQueue::receive_answers() {
  if (ending_ || !has_work()) return;
  try {
    if (transport_.try_receive(*(recovery_ ? recovery_->reply : calls_.front()->reply))) {
      progress_at_ = Clock::now();
      return recovery_ ? on_recovery(static_cast<v1::RecoverResponse&>(*recovery_->reply)) : on_acceptance();
    }
    const Clock::duration waited = Clock::now() - progress_at_;
    const bool is_out_of_time = recovery_ && waited >= kLeastRecoveryTimeout && Clock::now() >= give_up_at_;
    if (is_out_of_time || std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout_) {
      throw timed_out(connection_->address());
    }
  } catch (const Refused& refused) {
    progress_at_ = Clock::now();
    on_refusal(refused);
  } catch (const OutcomeUnknown& lost) {
    on_loss(lost);
  }
}

// A change to a sequence shows that the caller has moved on there from the calls that were given up. Those can no
// longer be repeated, but a step still guards its other sequences.
void CallQueue::on_acceptance() {
  Call& call = *calls_.front();
  const auto move_on = [&](const CallPtr& other) {
    if (!call.footprint.overlaps(other->footprint)) return false;
    other->request.reset();
    std::erase_if(other->guarded,
                  [&](uint64_t id) { return std::ranges::binary_search(call.footprint.sequences, id); });
    return other->guarded.empty();
  };
  if (call.changes && !call.was_accepted) given_up_.remove_if(move_on);
  if (call.kind == Call::Kind::kRelease) failed_appends_.forget(call.footprint.sequences);
  call.was_accepted = true;
  finish_oldest(nullptr);
}

void CallQueue::on_refusal(const Refused& refused) {
  const CallPtr call = calls_.front();
  has_seen_draining_ |= refused.reason() == Reason::kDraining;
  const bool is_busy = refused.reason() == Reason::kNoSlots || refused.reason() == Reason::kDraining;
  if (refused.reason() == Reason::kStaleHandle || (recovery_ && !is_busy)) {
    const std::exception_ptr failure = std::make_exception_ptr(refused);
    transport_.disconnect();
    while (!calls_.empty())
      finish_oldest(may_have_closed_ && calls_.front()->kind == Call::Kind::kClose ? nullptr : failure);
    give_up_at_.reset();
  } else if (is_busy && (recovery_ || call->was_accepted == true || call->is_owed)) {
    on_loss(refused);  // that is not the call's own answer
  } else if (call->was_accepted == true && call->kind == Call::Kind::kAdopt) {
    call->was_accepted.reset();  // the daemon has forgotten it: sent anew, it is refused if it started the sequence
  } else if (call->was_accepted == true && call->step == nullptr) {
    on_acceptance();  // the daemon has forgotten a call whose reply has at most the number of free pages
  } else if (call->was_accepted == true) {
    call->guarded = call->footprint.sequences;
    given_up_.push_back(call);
    const std::string text =
        "the step took effect the first time, but its results can no longer be had: give positions";
    finish_oldest(std::make_exception_ptr(Refused(grpc::FAILED_PRECONDITION, "bad-position", text, refused.address())));
  } else {
    finish_oldest(std::make_exception_ptr(refused));
  }
}

void CallQueue::finish_oldest(std::exception_ptr failure) {
  Call& call = *calls_.front();
  if (failure && call.kind == Call::Kind::kStep && call.changes) {
    failed_appends_.add(*call.footprint.layer, call.footprint.sequences, call.place, call.known_at);
  }
  if (given_up_.empty() || given_up_.back() != calls_.front()) call.request.reset();
  call.step = nullptr;
  call.failure = std::move(failure);
  call.is_done = true;
  calls_.pop_front();
  answered_.notify_all();
}

// Recovery

void CallQueue::on_loss(const CallError& cause) {
  transport_.disconnect();
  if (!recovery_) {
    auto request = std::make_unique<v1::RecoverRequest>();
    request->set_handle(handle_);
    recovery_.emplace(std::move(request), std::make_unique<v1::RecoverResponse>());
    Call& oldest = *calls_.front();
    may_have_closed_ |= oldest.kind == Call::Kind::kClose;
    pause_ = kFirstPause * ((1 << std::min(oldest.losses++, kAttempts)) - 1);
    give_up_at_ = time_after(oldest.losses < kAttempts ? reconnect_timeout_ : 0ms);
  }
  retry_at_ = Clock::now() + pause_;
  pause_ = std::clamp<std::chrono::milliseconds>(2 * pause_, kFirstPause, kLongestPause);
  if (retry_at_ < give_up_at_ && reconnect_timeout_ > 0ms) return;
  give_up(std::make_exception_ptr(OutcomeUnknown(cause.code(), cause.what(), connection_->address())));
}

void CallQueue::on_recovery(const v1::RecoverResponse& verdicts) {
  const auto judge = [&](const CallPtr& call) {
    if (call->was_accepted || call->set_number == nullptr) return;
    if (std::ranges::count(verdicts.accepted(), call->number) > 0) call->was_accepted = true;
    if (std::ranges::count(verdicts.refused(), call->number) > 0) call->was_accepted = false;
  };
  std::ranges::for_each(calls_ | std::views::take(kMostInFlight), judge);
  std::ranges::for_each(given_up_, judge);
  given_up_.remove_if([](const CallPtr& call) { return call->was_accepted != true; });
  recovery_.reset();
  give_up_at_.reset();
}

// The next call starts the recovery again.
void CallQueue::give_up(const std::exception_ptr& failure) {
  std::deque<CallPtr> owed;
  while (!calls_.empty()) {
    const CallPtr call = calls_.front();
    if (call->is_owed) {
      call->losses = 0;
      owed.push_back(call);
      calls_.pop_front();
      continue;
    }
    if (call->number != 0 && call->differs_if_repeated()) given_up_.push_back(call);
    if (call->step != nullptr) call->guarded = call->footprint.sequences;
    finish_oldest(failure);
  }
  calls_ = std::move(owed);
  give_up_at_.reset();
  retry_at_ = {};
}

}  // namespace attnd::client
