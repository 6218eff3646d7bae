#include "attnd/client/session/lease.h"

#include "attnd/common/sleep.h"

namespace attnd::client {
namespace {

constexpr int kRenewalsInLease = 4;
constexpr std::chrono::milliseconds kLongestRetry(1000);

struct Stopped {};

}  // namespace

void Lease::renew(std::chrono::seconds length) {
  const std::scoped_lock lock(mutex_);
  thread_ = length.count() == 0 ? std::jthread() : std::jthread(std::bind_front(&Lease::keep, this), length);
}

void Lease::keep(const std::stop_token& stop, std::chrono::milliseconds length) {
  const Interruptible until_stopped([&] {
    if (stop.stop_requested()) throw Stopped();
  });
  v1::ReleaseRequest nothing;
  nothing.set_handle(handle_);
  v1::ReleaseResponse reply;

  const std::chrono::milliseconds interval = length / kRenewalsInLease;
  for (auto pause = interval; sleep_unless_stopped(stop, pause);) {
    try {
      pause = std::min(interval / kRenewalsInLease, kLongestRetry);
      connection_->call(nothing, reply, std::min(interval, connection_->timeout()));
      pause = interval;
    } catch (const Refused& refused) {
      if (refused.reason() == Reason::kStaleHandle) return;
    } catch (const OutcomeUnknown&) {  // NOLINT(bugprone-empty-catch): it is tried again
    } catch (const Stopped&) {
      return;
    }
  }
}

}  // namespace attnd::client
