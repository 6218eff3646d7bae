// A Lane: the contract's messages over a lane::Link.
#include <array>
#include <system_error>

#include "attnd/client/client.h"
#include "attnd/client/connection.h"
#include "attnd/client/lane/link.h"

namespace attnd::client {
namespace {

// A step's tensors, taken out of it for as long as this lives. Their offsets stand in their place.
class Inputs {
 public:
  explicit Inputs(Step& step)
      : tensors_{step.has_q() ? step.mutable_q() : nullptr, step.has_k() ? step.mutable_k() : nullptr,
                 step.has_v() ? step.mutable_v() : nullptr} {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] == nullptr) continue;
      data_[i].swap(*tensors_[i]->mutable_data());
      *tensors_[i]->mutable_in_lane() = extent(bytes_, data_[i].size());
      bytes_ += lane::aligned(data_[i].size());
    }
  }

  ~Inputs() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] != nullptr) tensors_[i]->set_data(std::move(data_[i]));
    }
  }

  std::array<std::string_view, 3> views() const { return {data_[0], data_[1], data_[2]}; }
  uint64_t bytes() const { return bytes_; }

  // At least what the results take. An LSE is a float for each vector of q, which has 8 bytes or more.
  uint64_t result_bytes(const Step& step) const {
    const bool widens =
        step.output_dtype() == v1::DTYPE_F32 && (step.has_q() ? step.q() : step.k()).dtype() != v1::DTYPE_F32;
    const uint64_t q_bytes = lane::aligned(data_[0].size());
    return (step.skip_read_back() ? q_bytes : bytes_) * (widens ? 2 : 1) + (step.return_lse() ? q_bytes / 2 : 0);
  }

 private:
  static v1::Extent extent(uint64_t offset, uint64_t bytes) {
    v1::Extent extent;
    extent.set_offset(offset);
    extent.set_bytes(bytes);
    return extent;
  }

  std::array<v1::Tensor*, 3> tensors_;
  std::array<std::string, 3> data_;
  uint64_t bytes_ = 0;
};

Reply to_reply(const lane::Link::Reply& from) {
  Reply reply;
  reply.ParseFromArray(from.note.data(), static_cast<int>(from.note.size()));
  const auto fetch = [&](v1::Tensor* tensor) {
    const auto bytes = from.results.subspan(tensor->in_lane().offset(), tensor->in_lane().bytes());
    tensor->set_data(bytes.data(), bytes.size());
  };
  if (reply.has_out()) fetch(reply.mutable_out());
  if (reply.has_k_rd()) fetch(reply.mutable_k_rd());
  if (reply.has_v_rd()) fetch(reply.mutable_v_rd());
  if (reply.has_lse()) fetch(reply.mutable_lse());
  return reply;
}

}  // namespace

class Lane::Call {
 public:
  Call(const std::string& path, std::chrono::milliseconds timeout, uint64_t handle)
      : timeout_(timeout), handle_(handle), link_(path, timeout) {}

  void send(Step& step) {
    step.set_handle(handle_);
    const Inputs inputs(step);
    step.SerializeToString(&message_);
    const uint64_t result_bytes = inputs.result_bytes(step);
    if (!link_.fits(message_.size(), inputs.bytes(), result_bytes)) {
      throw Refused(
          grpc::INVALID_ARGUMENT, "over-limit",
          "the step and its results take more than the lane's " + std::to_string(link_.space_bytes()) + " bytes");
    }
    while (!link_.send(message_, inputs.views(), result_bytes)) keep_next();
  }

  Reply receive() {
    if (kept_.empty()) keep_next();
    Kept kept = std::move(kept_.front());
    kept_.pop_front();
    if (kept.outcome == lane::Outcome::kRefused) link_.resume();
    if (kept.outcome != lane::Outcome::kDone) std::rethrow_exception(kept.failure);
    return std::move(kept.reply);
  }

  size_t in_flight() const { return kept_.size() + link_.in_flight(); }

 private:
  struct Kept {
    lane::Outcome outcome;
    Reply reply;
    std::exception_ptr failure;
  };

  void keep_next() try {
    const std::optional<lane::Link::Reply> reply = link_.receive(timeout_);
    if (!reply) throw OutcomeUnknown(grpc::DEADLINE_EXCEEDED, "the lane made no progress within the timeout");
    if (reply->outcome == lane::Outcome::kDone) return kept_.push_back({reply->outcome, to_reply(*reply)});
    const std::string note(reply->note);
    if (reply->outcome == lane::Outcome::kRefused) {
      failure_ = std::make_exception_ptr(Refused(reply->status, std::string(reply->reason), note));
    } else if (reply->outcome != lane::Outcome::kSkipped) {
      failure_ = std::make_exception_ptr(OutcomeUnknown(grpc::INTERNAL, note));
    }
    kept_.push_back({.outcome = reply->outcome, .failure = failure_});
  } catch (const std::system_error& error) {
    throw OutcomeUnknown(grpc::UNAVAILABLE, error.what());
  }

  std::chrono::milliseconds timeout_;
  uint64_t handle_;
  lane::Link link_;
  std::string message_;
  std::deque<Kept> kept_;
  std::exception_ptr failure_;  // the last, which skipped steps share
};

Lane::Lane(const Connection& connection, const std::string& path, uint64_t handle) try
    : call_(std::make_unique<Call>(path, connection.timeout, handle)) {
} catch (const lane::AllTaken& error) {
  throw Refused(grpc::RESOURCE_EXHAUSTED, "no-slots", error.what());
} catch (const std::system_error& error) {
  throw OutcomeUnknown(grpc::UNAVAILABLE, error.what());
}

Lane::Lane(Lane&&) noexcept = default;
Lane& Lane::operator=(Lane&&) noexcept = default;
Lane::~Lane() = default;

void Lane::send(Step& step) { call_->send(step); }
Reply Lane::receive() { return call_->receive(); }
size_t Lane::in_flight() const { return call_->in_flight(); }

}  // namespace attnd::client
