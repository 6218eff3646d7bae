#include "attnd/client/channel/lane_channel.h"

#include <grpcpp/support/status_code_enum.h>

#include <array>
#include <cstring>
#include <system_error>

#include "attnd/client/channel/rpc.h"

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

LaneChannel::LaneChannel(const Connection& connection, std::string path, uint64_t instance,
                         std::chrono::milliseconds timeout) try
    : address_(connection.address()), path_(std::move(path)), timeout_(connection.timeout()), link_(path_, timeout) {
  if (link_.instance() == instance) return;
  throw Refused(grpc::INVALID_ARGUMENT, "malformed",
                "the lane " + path_ + " belongs to another daemon than " + address_ + ": give that one's --lane",
                address_);
} catch (const lane::AllTaken& error) {
  throw Refused(grpc::RESOURCE_EXHAUSTED, "no-slots", error.what(), connection.address());
} catch (const std::system_error& error) {
  throw OutcomeUnknown(grpc::UNAVAILABLE, error.what(), connection.address());
}

bool LaneChannel::fits(Step& step) const {
  constexpr uint64_t kHandleAndNumber = 20;
  const Extents extents(step, bytes_held);
  return link_.fits(step.ByteSizeLong() + kHandleAndNumber, extents.bytes(), extents.result_bytes(step));
}

std::optional<Lane::Inputs> LaneChannel::try_prepare(Step& step, bool has_data) {
  const Extents extents(step, has_data ? bytes_held : bytes_by_shape);
  const uint64_t result_bytes = extents.result_bytes(step);
  if (!step.SerializeToString(&message_) || !link_.fits(message_.size(), extents.bytes(), result_bytes)) {
    throw Refused(
        grpc::INVALID_ARGUMENT, "over-limit",
        "the step and its results take more than the lane's " + std::to_string(link_.space_bytes()) + " bytes",
        address_);
  }
  const auto room = link_.prepare(message_, extents.bytes(), result_bytes);
  return room ? std::optional(extents.within(*room)) : std::nullopt;
}

bool LaneChannel::try_send(Step& step) {
  const std::optional<Lane::Inputs> to = try_prepare(step, true);
  if (!to) return false;
  std::memcpy(to->q.data(), step.q().data().data(), to->q.size());
  std::memcpy(to->k.data(), step.k().data().data(), to->k.size());
  std::memcpy(to->v.data(), step.v().data().data(), to->v.size());
  commit();
  return true;
}

void LaneChannel::make_room() {
  keep_next();
  copy_out_of_lane(kept_.back().reply, kept_.back().results);
}

bool LaneChannel::wait(std::chrono::nanoseconds limit) try {
  return link_.wait(limit);
} catch (const std::system_error& error) {
  throw OutcomeUnknown(grpc::UNAVAILABLE, error.what(), address_);
}

Reply LaneChannel::receive() {
  take_oldest();
  copy_out_of_lane(last_.reply, last_.results);
  return std::move(last_.reply);
}

Lane::Results LaneChannel::receive_in_place() {
  take_oldest();
  const Reply& reply = last_.reply;
  const auto data = [&](const v1::Tensor& tensor) { return data_of(tensor, last_.results); };
  return {data(reply.out()), data(reply.k_rd()), data(reply.v_rd()), data(reply.lse()), reply.free_pages()};
}

void LaneChannel::take_oldest() {
  if (in_flight() == 0) throw std::logic_error("receive with no step in flight");
  if (kept_.empty()) keep_next();
  last_ = std::move(kept_.front());
  kept_.pop_front();
  if (last_.outcome == lane::Outcome::kRefused) link_.resume();
  if (last_.outcome != lane::Outcome::kDone) std::rethrow_exception(last_.failure);
}

void LaneChannel::keep_next() {
  if (!wait(time_after(timeout_) - Clock::now())) throw timed_out(address_);
  const lane::Link::Reply reply = link_.receive();
  if (reply.outcome == lane::Outcome::kDone) {
    kept_.push_back({.outcome = reply.outcome, .results = reply.results});
    if (kept_.back().reply.ParseFromArray(reply.note.data(), static_cast<int>(reply.note.size()))) return;
    kept_.pop_back();
    throw OutcomeUnknown(grpc::INTERNAL, "the lane's reply does not parse", address_);
  }
  const std::string note(reply.note);
  if (reply.outcome == lane::Outcome::kRefused) {
    failure_ =
        std::make_exception_ptr(Refused(static_cast<int>(reply.status), std::string(reply.reason), note, address_));
  } else if (reply.outcome != lane::Outcome::kSkipped) {
    failure_ = std::make_exception_ptr(OutcomeUnknown(grpc::INTERNAL, note, address_));
  }
  kept_.push_back({.outcome = reply.outcome, .failure = failure_});
}

// Lane

Lane::Lane(Session session, std::shared_ptr<LaneChannel> channel)
    : session_(std::move(session)), channel_(std::move(channel)) {}

LaneChannel& Lane::channel() const {
  session_.connection().check_not_inherited();
  return *channel_;
}

void Lane::send(Step& step) {
  step.set_handle(session_.handle());
  while (!channel().try_send(step)) channel().make_room();
}

Lane::Inputs Lane::prepare(Step& step) {
  step.set_handle(session_.handle());
  while (true) {
    if (const std::optional<Inputs> to = channel().try_prepare(step, false)) return *to;
    channel().make_room();
  }
}

void Lane::commit() { channel().commit(); }
Lane::Results Lane::receive_in_place() { return channel().receive_in_place(); }
Reply Lane::receive() { return channel().receive(); }
size_t Lane::in_flight() const { return channel().in_flight(); }

}  // namespace attnd::client
