// gRPC's blocking API needs one thread to read and one to write. The two take whichever job is free, writing first.
// So the thread that read a lone step also answers it. While a client keeps to lone steps, the other is not even woken
// to read on: it looks in now and then, in case the client has begun to pipeline.
#include "attnd/server/rpc/step_stream.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "attnd/server/admission/wire.h"

namespace attnd::server {
namespace {

constexpr size_t kStreamSteps = 64;  // submitted and not yet written
constexpr uint32_t kLoneStepsToTrust = 8;
constexpr std::chrono::milliseconds kLookInInterval(1);

class Pipeline {
 public:
  Pipeline(Admission& admission, Call& call) : admission_(admission), call_(call) {}

  void run() {
    {
      const std::jthread second([this] { work(); });
      work();
    }
    if (failure_) std::rethrow_exception(failure_);
    if (refusal_) std::rethrow_exception(refusal_);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool can_write() const { return !writing_ && !steps_.empty() && !broken_; }
  bool can_read() const {
    return !reading_ && !read_all_ && !broken_ && steps_.size() < kStreamSteps && bytes_ < kPipelinedBytes;
  }
  bool finished() const { return broken_ || (read_all_ && steps_.empty()); }

  void work() {
    Lock lock(mutex_);
    while (!finished()) {
      if (can_write()) {
        write_one(lock);
      } else if (can_read()) {
        read_one(lock);
      } else {
        stand_by(lock);
      }
    }
    changed_.notify_one();
  }

  void stand_by(Lock& lock) {
    const uint64_t before = lone_steps_;
    looks_in_ = before >= kLoneStepsToTrust;
    if (!looks_in_) return changed_.wait(lock);
    changed_.wait_for(lock, kLookInInterval);
    looks_in_ = false;
    if (lone_steps_ == before) lone_steps_ = 0;  // so that an idle stream sleeps
  }

  // Marks a job as this thread's, and wakes the other thread if that leaves one for it.
  void take(bool& job, Lock& lock) {
    job = true;
    const bool more = can_write() || (can_read() && !looks_in_);
    lock.unlock();
    if (more) changed_.notify_one();
  }

  void read_one(Lock& lock) {
    take(reading_, lock);
    std::optional<SubmittedStep> step;
    try {
      if (grpc::ByteBuffer request; call_.read(request)) step = submit_request(admission_, call_, request);
    } catch (const std::exception&) {
      refusal_ = std::current_exception();
    }
    lock.lock();
    reading_ = false;
    read_all_ = !step;
    if (!step) return;
    lone_steps_ = steps_.size() > size_t{replying_} ? 0 : lone_steps_ + 1;
    bytes_ += step->share.bytes();
    steps_.push_back(*std::move(step));
    call_.is_owed_replies = true;
  }

  void write_one(Lock& lock) {
    SubmittedStep& step = steps_.front();  // stays valid while the reader adds to the deque
    const uint64_t bytes = step.share.bytes();
    take(writing_, lock);
    bool written = false;
    try {
      const grpc::ByteBuffer reply = reply_to(admission_, std::move(step));
      replying_ = true;
      written = call_.write(reply);
    } catch (const std::exception& error) {
      failure_ = std::current_exception();
      // Only a cancellation ends the other thread's read, and the client may be waiting for this very reply.
      call_.cancel(grpc::INTERNAL, error.what());
    }
    lock.lock();
    writing_ = replying_ = false;
    broken_ = !written;
    bytes_ -= bytes;
    steps_.pop_front();
    call_.is_owed_replies = !steps_.empty();
  }

  Admission& admission_;
  Call& call_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<SubmittedStep> steps_;  // submitted and not yet written
  uint64_t bytes_ = 0;
  bool reading_ = false;
  bool writing_ = false;
  std::atomic<bool> replying_ = false;  // the client may already have the oldest step's reply
  bool looks_in_ = false;
  uint64_t lone_steps_ = 0;  // in a row
  bool read_all_ = false;    // the client has finished, or a step was refused
  bool broken_ = false;      // a reply could not be written, so no later one can

  std::exception_ptr refusal_;  // set only by the thread that is reading
  std::exception_ptr failure_;  // and by the one that is writing
};

}  // namespace

SubmittedStep submit_request(Admission& admission, Call& call, grpc::ByteBuffer& bytes) {
  Arrival arrival(call, bytes.Length());
  v1::AppendAttendRequest request;
  admission.parse(arrival, bytes, request);
  std::vector<Row> rows;
  return admission.submit(arrival, request.call(), to_step(request, rows));
}

grpc::ByteBuffer reply_to(Admission& admission, SubmittedStep step) {
  const auto owner = std::make_shared<SubmittedStep>(std::move(step));
  return serialize_step_reply(admission.finish(*owner), owner);
}

void serve_steps(Admission& admission, Call& call) { Pipeline(admission, call).run(); }

}  // namespace attnd::server
