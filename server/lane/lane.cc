#include "attnd/server/lane/lane.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/admission/wire.h"
#include "attnd/server/base/status.h"

namespace attnd::server {
namespace {

// The fence keeps the compiler from reading the client's memory again in place of the copy.
void copy_once(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void set_note(lane::Answer& answer, lane::Outcome outcome, std::string_view note) {
  answer.outcome = outcome;
  answer.note_bytes = note.copy(answer.note, sizeof answer.note);
}

// The shapes are not yet checked, so it saturates.
uint64_t room_for(const Outputs& outputs) {
  uint64_t room = 0;
  for (const auto* tensor : {&outputs.out, &outputs.k_rd, &outputs.v_rd, &outputs.lse}) {
    room += lane::aligned(std::min(bytes_of(*tensor), uint64_t{1} << 60));
  }
  return room;
}

// One after another, each aligned. They must fit.
Destinations lay_out(const Outputs& outputs, std::span<std::byte> room) {
  const auto take = [&](const std::optional<Tensor>& tensor) {
    return std::exchange(room, room.subspan(lane::aligned(bytes_of(tensor)))).first(bytes_of(tensor));
  };
  return {Memory::kMapped, take(outputs.out), take(outputs.k_rd), take(outputs.v_rd), take(outputs.lse)};
}

}  // namespace

// Sealed, since a client that could shrink the memory would kill the daemon with SIGBUS.
Lane::Lane(Admission& admission, lane::FileDescriptor socket, uint64_t bytes)
    : admission_(admission), socket_(std::move(socket)) {
  const lane::FileDescriptor memory(memfd_create("attnd-lane", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  lane::require(memory.get() >= 0 && ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0 &&
                    fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0,
                "make a lane's memory");
  mapping_ = std::make_shared<lane::Mapping>(memory, bytes);
  const uint64_t instance = admission_.instance();
  std::memcpy(mapping_->space().data(), &instance, sizeof instance);
  try {
    pinned_ = admission_.engine().pin(mapping_->bytes(), mapping_);
  } catch (const EngineError&) {
    lane::send_welcome(socket_, 0, lane::FileDescriptor());
    throw;
  }
  lane::send_welcome(socket_, bytes, memory);
}

void Lane::serve(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { shutdown(socket_.get(), SHUT_RD); });
  lane::Bell& requested = mapping_->header().requested;
  while (!(stop.stop_requested() && taken_.empty())) {
    const uint64_t unanswered = requested.count - answered_;
    if (unanswered > lane::kSlots || unanswered < taken_.size()) {
      return spdlog::debug("closing a lane whose count of steps is out of order");
    }
    // Steps may all name the same bytes, so the lane's size does not by itself bound what their messages become.
    const bool takes = unanswered > taken_.size() && taken_bytes_ < kPipelinedBytes;
    if (takes) take();
    if (taken_.empty()) {
      if (requested.listen(answered_, socket_.get(), std::chrono::hours(1)) == lane::Heard::kHangUp) return;
    } else if (auto& oldest = taken_.front().step;
               !takes || !oldest || (taken_.size() > 1 && oldest->pending.wait_for({}))) {
      answer_oldest();
    }
  }
}

bool Lane::is_gone() {
  pollfd hang_up{socket_.get()};
  return poll(&hang_up, 1, 0) > 0;
}

// The newest of those taken is the one that waits.
void Lane::catch_up(std::chrono::nanoseconds patience) {
  while (taken_.size() > 1) {
    if (auto& oldest = taken_.front().step; oldest && !oldest->pending.wait_for(patience)) break;
    answer_oldest();
  }
  is_owed_replies = taken_.size() > 1;
}

void Lane::take() {
  lane::Request request;
  copy_once(&request, &mapping_->header().requests[(answered_ + taken_.size()) % lane::kSlots], sizeof request);
  is_owed_replies.store(!taken_.empty(), std::memory_order_relaxed);
  Taken& taken = taken_.emplace_back();
  if (request.refusals != refusals_) return set_note(taken.answer, lane::Outcome::kSkipped, "");
  try {
    taken.step = submit(request, taken.answer);
    taken_bytes_ += taken.step->share.bytes();
  } catch (const Refused& refused) {
    admission_.metrics().count(refused);
    ++refusals_;
    set_note(taken.answer, lane::Outcome::kRefused, refused.what());
    taken.answer.status = code_of(refused.reason);
    std::string_view(name_of(refused.reason)).copy(taken.answer.reason, sizeof taken.answer.reason);
  } catch (const std::exception& error) {
    if (dynamic_cast<const Abandoned*>(&error) != nullptr) admission_.metrics().count(Drop::kAbandonedCall);
    ++refusals_;
    set_note(taken.answer, lane::Outcome::kUnknown, error.what());
  }
}

std::span<std::byte> Lane::find(const char* name, lane::Extent extent) const {
  return locate(name, mapping_->space(), extent.offset, extent.bytes);
}

SubmittedStep Lane::submit(const lane::Request& request, lane::Answer& answer) {
  const std::span<const std::byte> message = find("the message", request.message);
  const std::span<std::byte> inputs = find("the inputs", request.inputs);
  const std::span<std::byte> results = find("the room for results", request.results);
  Arrival arrival(*this, message.size());
  std::string copy(message.size(), '\0');
  copy_once(copy.data(), message.data(), message.size());

  alignas(8) std::array<char, 8192> memory;  // enough for most steps' messages, which then allocate nothing
  google::protobuf::Arena arena(memory.data(), memory.size());
  auto& parsed = *v1::AppendAttendRequest::default_instance().New(&arena);
  admission_.parse(arrival, copy, parsed);
  std::vector<Row> rows;
  Step step = to_step(parsed, rows, inputs);
  const Outputs outputs = step.q || step.k ? outputs_of(step, admission_.description().cache) : Outputs{};
  if (const uint64_t needed = room_for(outputs); needed > results.size()) {
    admission_.require_valid(step);
    throw Refused(
        refuse(Reason::kOverLimit, "the results take {} bytes, but have room for {}", needed, results.size()));
  }
  step.destinations = lay_out(outputs, results);
  arrival.bytes += bytes_of(step.q) + bytes_of(step.k) + bytes_of(step.v);
  SubmittedStep submitted = admission_.submit(arrival, parsed.call(), step);

  // The answer is made while the step runs.
  auto& reply = *v1::AppendAttendResponse::default_instance().New(&arena);
  describe_in_lane(outputs, *step.destinations, results, reply);
  reply.set_free_pages(submitted.pending.free_pages());
  set_note(answer, lane::Outcome::kDone, reply.SerializeAsString());
  return submitted;
}

void Lane::answer_oldest() {
  auto& [step, answer] = taken_.front();
  if (step) {
    taken_bytes_ -= step->share.bytes();
    try {
      admission_.finish(*step);
    } catch (const std::exception& error) {
      set_note(answer, lane::Outcome::kUnknown, error.what());
    }
  }
  lane::Header& header = mapping_->header();
  std::memcpy(&header.answers[answered_ % lane::kSlots], &answer, offsetof(lane::Answer, note) + answer.note_bytes);
  header.answered.ring(++answered_, socket_.get());
  taken_.pop_front();
}

}  // namespace attnd::server
