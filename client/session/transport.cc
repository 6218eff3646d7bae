#include "attnd/client/session/transport.h"

namespace attnd::client {
namespace {

constexpr std::chrono::milliseconds kLaneAttemptInterval(1000);

}  // namespace

Transport::Transport(std::shared_ptr<Connection> connection, std::shared_ptr<LaneChannel> lane, uint64_t instance)
    : connection_(std::move(connection)),
      instance_(instance),
      lane_path_(lane ? lane->path() : ""),
      lane_(std::move(lane)) {}

bool Transport::try_send(Call& call) {
  const bool by_lane = call.step != nullptr && lane_ && lane_->fits(*call.step);
  if (in_flight_ > 0 && (call.step == nullptr || by_lane != is_by_lane_ || !(by_lane || has_stream()))) return false;
  is_by_lane_ = by_lane;
  if (by_lane) {
    if (!lane_->try_send(*call.step)) return false;
  } else if (call.step == nullptr) {
    rpc_ = std::make_shared<Rpc>(*connection_, *call.request);
  } else {
    if (!has_stream()) rpc_ = std::make_shared<Rpc>(*connection_);
    // A stream that has ended takes one step unsent, to be answered with the reason.
    if (!rpc_->can_write() && !(rpc_->is_over() && in_flight_ == 0)) return false;
    if (rpc_->can_write()) rpc_->write(call.step);
  }
  ++in_flight_;
  return true;
}

void Transport::wait(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
  if (const std::shared_ptr<LaneChannel> lane = is_by_lane_ ? lane_ : nullptr) {
    lock.unlock();
    bool has_news = true;
    try {
      has_news = lane->wait(deadline - Clock::now());
    } catch (const OutcomeUnknown&) {  // NOLINT(bugprone-empty-catch): receiving throws it again
    }
    lock.lock();
    lane_has_news_ = has_news && lane == lane_;
  } else if (const std::shared_ptr<Rpc> rpc = rpc_; rpc && !rpc->is_over()) {
    lock.unlock();
    const std::optional<Rpc::Event> event = rpc->wait(deadline);
    lock.lock();
    rpc->handle(event);
  }
}

bool Transport::try_receive(Message& reply) {
  if (is_by_lane_) return try_receive_from_lane(reply);
  if (in_flight_ == 0) return false;
  if (rpc_->read(reply)) {
    --in_flight_;
    if (!rpc_->is_stream()) rpc_.reset();
    return true;
  }
  if (!rpc_->is_over()) return false;
  in_flight_ = 0;
  std::exchange(rpc_, nullptr)->throw_failure();
}

// The steps that were behind a refusal are still answered, as skipped, before any that were sent after it.
bool Transport::try_receive_from_lane(Message& reply) {
  if (!std::exchange(lane_has_news_, false)) return false;
  const bool was_skipped = lane_->in_flight() > in_flight_;
  try {
    static_cast<Reply&>(reply) = lane_->receive();
  } catch (const Refused&) {
    if (was_skipped) return false;
    in_flight_ = 0;
    throw;
  }
  --in_flight_;
  return true;
}

void Transport::disconnect() {
  rpc_.reset();
  lane_.reset();
  in_flight_ = 0;
  is_by_lane_ = lane_has_news_ = false;
  next_lane_attempt_ = {};
  connection_->reconnect();
}

void Transport::reopen_lane() {
  if (lane_ || lane_path_.empty() || Clock::now() < next_lane_attempt_) return;
  try {
    lane_ = make_unforkable<LaneChannel>(*connection_, lane_path_, instance_, kLaneAttemptInterval);
  } catch (const CallError&) {
    next_lane_attempt_ = Clock::now() + kLaneAttemptInterval;
  }
}

}  // namespace attnd::client
