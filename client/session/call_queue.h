// A session's unanswered calls. They take effect in order and once each, whatever becomes of the connection.
//
// Each attempt at a call has a number. After a loss, Recover stops the attempts that the daemon has not decided, and
// lists those that it has. The first kind go again under new numbers. The second go again under their own, and so get
// the answers that were lost. The name is never reopened, so a client that has been replaced stays replaced.
//
// A thread that waits for a call drives the transport itself, so a lone call meets no other thread. While calls are
// queued and nobody waits, a thread of the queue's own drives.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>

#include "attnd/client/session/transport.h"

namespace attnd::client {

class CallQueue : public std::enable_shared_from_this<CallQueue> {
 public:
  using CallPtr = std::shared_ptr<Call>;

  CallQueue(std::shared_ptr<Connection> connection, uint64_t handle, const v1::DescribeResponse& daemon,
            std::shared_ptr<LaneChannel> lane);

  // A caller that does not go straight on to `wait` must say so.
  void add(const CallPtr& call, bool will_wait);
  // Whether the call is answered by then. If the wait is interrupted, later steps no longer count on the call.
  bool wait(Call& call, Clock::time_point deadline);
  // For a caller that was interrupted before it could wait.
  void abandon(Call& call);
  // For a call that is answered.
  void throw_if_failed(Call& call);

  // Fails the queued calls. Each later one gets one attempt, of at most that long.
  void hurry(std::chrono::milliseconds timeout);
  // Fails the queued calls and all later ones, as stale for that cause.
  void end(const std::string& cause);
  bool has_seen_draining() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock() const;
  void report(Call& call);
  bool has_work() const;
  void drive(Lock& lock, Clock::time_point deadline);
  void drive_in_background();
  void start_background();

  void send_calls();
  bool may_follow_those_in_flight(const Call& call) const;
  bool claim_given_up(Call& call);
  std::exception_ptr own_refusal(Call& call);
  void receive_answers();
  void on_acceptance();
  void on_refusal(const Refused& refused);
  void finish_oldest(std::exception_ptr failure);

  void on_loss(const CallError& cause);
  void on_recovery(const v1::RecoverResponse& verdicts);
  void give_up(const std::exception_ptr& failure);

  const std::shared_ptr<Connection> connection_;
  const uint64_t handle_;
  const Layers layers_;
  const bool has_scheduler_pages_;

  mutable std::mutex mutex_;
  std::chrono::milliseconds timeout_;
  std::chrono::milliseconds reconnect_timeout_;
  std::exception_ptr ending_;
  bool has_seen_draining_ = false;

  Transport transport_;
  std::deque<CallPtr> calls_;  // the first are in flight, unless `recovery_` is
  uint64_t next_place_ = 1;
  uint64_t last_number_ = 0;
  Clock::time_point progress_at_;  // of the last answer, or of the first send since all was answered
  FailedAppends failed_appends_;

  // From a loss until Recover has been answered.
  std::optional<Call> recovery_;
  std::optional<Clock::time_point> give_up_at_;
  Clock::time_point retry_at_;
  std::chrono::milliseconds pause_{};
  bool may_have_closed_ = false;
  // Calls that differ if repeated, whose callers got OutcomeUnknown, and which have taken effect or may have. A
  // caller's repeat of one takes over its number.
  std::list<CallPtr> given_up_;

  std::condition_variable answered_;
  std::condition_variable needs_background_;
  int waiters_ = 0;
  bool is_driven_ = false;
  bool has_background_ = false;
  bool background_sees_stream_ = false;
};

}  // namespace attnd::client
