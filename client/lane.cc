// A Lane: the contract's messages over a lane::Link.
#include <array>
#include <cstring>
#include <system_error>

#include "attnd/client/client.h"
#include "attnd/client/connection.h"
#include "attnd/client/lane/link.h"

namespace attnd::client {
namespace {

// Far more than any lane holds, and far from overflowing.
constexpr uint64_t kHugeBytes = uint64_t{1} << 31;

uint64_t bytes_held(const v1::Tensor& tensor) { return tensor.data().size(); }

uint64_t bytes_by_shape(const v1::Tensor& tensor) {
  uint64_t bytes = tensor.dtype() == v1::DTYPE_F32 ? 4 : 2;
  for (const uint32_t size : tensor.shape()) bytes = std::min(bytes * size, kHugeBytes);
  return bytes;
}

// A step's tensors, taken out of it for as long as this lives. Their offsets stand in their place.
class Extents {
 public:
  Extents(Step& step, uint64_t (*bytes_of)(const v1::Tensor&))
      : tensors_{step.has_q() ? step.mutable_q() : nullptr, step.has_k() ? step.mutable_k() : nullptr,
                 step.has_v() ? step.mutable_v() : nullptr} {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] == nullptr) continue;
      extents_[i] = {bytes_, bytes_of(*tensors_[i])};
      data_[i].swap(*tensors_[i]->mutable_data());
      tensors_[i]->mutable_in_lane()->set_offset(extents_[i].offset);
      tensors_[i]->mutable_in_lane()->set_bytes(extents_[i].bytes);
      bytes_ += lane::aligned(extents_[i].bytes);
    }
  }

  ~Extents() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] != nullptr) tensors_[i]->set_data(std::move(data_[i]));
    }
  }

  uint64_t bytes() const { return bytes_; }

  Lane::Inputs within(std::span<std::byte> room) const {
    const auto part = [&](size_t i) { return room.subspan(extents_[i].offset, extents_[i].bytes); };
    return {part(0), part(1), part(2)};
  }

  // At least what the results take. An LSE is a float for each vector of q, which has 8 bytes or more.
  uint64_t result_bytes(const Step& step) const {
    const bool widens =
        step.output_dtype() == v1::DTYPE_F32 && (step.has_q() ? step.q() : step.k()).dtype() != v1::DTYPE_F32;
    const uint64_t q_bytes = lane::aligned(extents_[0].bytes);
    return (step.skip_read_back() ? q_bytes : bytes_) * (widens ? 2 : 1) + (step.return_lse() ? q_bytes / 2 : 0);
  }

 private:
  std::array<v1::Tensor*, 3> tensors_;
  std::array<std::string, 3> data_;
  std::array<lane::Extent, 3> extents_ = {};
  uint64_t bytes_ = 0;
};

// `results` are the step's in the lane, which the tensor need not be in.
std::span<const std::byte> data_of(const v1::Tensor& tensor, std::span<const std::byte> results) {
  if (!tensor.has_in_lane()) return std::as_bytes(std::span(tensor.data()));
  return results.subspan(tensor.in_lane().offset(), tensor.in_lane().bytes());
}

void copy_out_of_lane(Reply& reply, std::span<const std::byte> results) {
  const auto fetch = [&](v1::Tensor* tensor) {
    const std::span<const std::byte> bytes = data_of(*tensor, results);
    tensor->set_data(bytes.data(), bytes.size());
  };
  if (reply.out().has_in_lane()) fetch(reply.mutable_out());
  if (reply.k_rd().has_in_lane()) fetch(reply.mutable_k_rd());
  if (reply.v_rd().has_in_lane()) fetch(reply.mutable_v_rd());
  if (reply.lse().has_in_lane()) fetch(reply.mutable_lse());
}

}  // namespace

class Lane::Call {
 public:
  Call(const std::string& path, std::chrono::milliseconds timeout, uint64_t handle)
      : timeout_(timeout), handle_(handle), link_(path, timeout) {}

  Inputs prepare(Step& step, uint64_t (*bytes_of)(const v1::Tensor&)) {
    step.set_handle(handle_);
    const Extents extents(step, bytes_of);
    if (!step.SerializeToString(&message_))
      throw Refused(grpc::INVALID_ARGUMENT, "over-limit", "the step has over 2 GiB");
    const uint64_t result_bytes = extents.result_bytes(step);
    if (!link_.fits(message_.size(), extents.bytes(), result_bytes)) {
      throw Refused(
          grpc::INVALID_ARGUMENT, "over-limit",
          "the step and its results take more than the lane's " + std::to_string(link_.space_bytes()) + " bytes");
    }
    while (true) {
      if (const auto room = link_.prepare(message_, extents.bytes(), result_bytes)) return extents.within(*room);
      keep_next();
      copy_out_of_lane(kept_.back().reply, kept_.back().results);
    }
  }

  void commit() { link_.commit(); }

  Reply receive() {
    take_oldest();
    copy_out_of_lane(last_.reply, last_.results);
    return std::move(last_.reply);
  }

  Results receive_in_place() {
    take_oldest();
    const Reply& reply = last_.reply;
    const auto data = [&](const v1::Tensor& tensor) { return data_of(tensor, last_.results); };
    return {data(reply.out()), data(reply.k_rd()), data(reply.v_rd()), data(reply.lse()), reply.free_pages()};
  }

  size_t in_flight() const { return kept_.size() + link_.in_flight(); }

 private:
  struct Kept {
    lane::Outcome outcome;
    Reply reply;
    std::span<const std::byte> results;
    std::exception_ptr failure;
  };

  void take_oldest() {
    if (kept_.empty()) keep_next();
    last_ = std::move(kept_.front());
    kept_.pop_front();
    if (last_.outcome == lane::Outcome::kRefused) link_.resume();
    if (last_.outcome != lane::Outcome::kDone) std::rethrow_exception(last_.failure);
  }

  void keep_next() try {
    const std::optional<lane::Link::Reply> reply = link_.receive(timeout_);
    if (!reply) throw OutcomeUnknown(grpc::DEADLINE_EXCEEDED, "the lane made no progress within the timeout");
    if (reply->outcome == lane::Outcome::kDone) {
      kept_.push_back({.outcome = reply->outcome, .results = reply->results});
      if (kept_.back().reply.ParseFromArray(reply->note.data(), static_cast<int>(reply->note.size()))) return;
      kept_.pop_back();
      throw OutcomeUnknown(grpc::INTERNAL, "the lane's reply does not parse");
    }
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
  Kept last_;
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

void Lane::send(Step& step) {
  const Inputs to = call_->prepare(step, bytes_held);
  std::memcpy(to.q.data(), step.q().data().data(), to.q.size());
  std::memcpy(to.k.data(), step.k().data().data(), to.k.size());
  std::memcpy(to.v.data(), step.v().data().data(), to.v.size());
  call_->commit();
}

Lane::Inputs Lane::prepare(Step& step) { return call_->prepare(step, bytes_by_shape); }
void Lane::commit() { call_->commit(); }
Lane::Results Lane::receive_in_place() { return call_->receive_in_place(); }
Reply Lane::receive() { return call_->receive(); }
size_t Lane::in_flight() const { return call_->in_flight(); }

}  // namespace attnd::client
