// The daemon's end of one lane. The client may rewrite its memory at any time, so each word of it is read once,
// but for the tensors: the backend uses those in place, and no value in them can do harm.
#pragma once

#include <deque>
#include <stop_token>

#include "attnd/proto/lane/posix.h"
#include "attnd/server/admission/admission.h"

namespace attnd::server {

class Lane final : public Caller {
 public:
  // Makes the memory, and hands it to the client at the socket's other end. Throws if it cannot.
  Lane(Admission& admission, lane::FileDescriptor socket, uint64_t bytes);

  // Returns when the client has gone or has broken the protocol, or on a stop, once its accepted steps are over.
  void serve(const std::stop_token& stop);

  bool is_gone() override;
  void catch_up(std::chrono::nanoseconds patience) override;

 private:
  struct Taken {
    std::optional<SubmittedStep> step;
    lane::Answer answer = {};  // as far as it is known
  };

  void take();
  SubmittedStep submit(const lane::Request& request, lane::Answer& answer);
  void answer_oldest();
  std::span<std::byte> find(const char* name, lane::Extent extent) const;

  Admission& admission_;
  lane::FileDescriptor socket_;
  std::shared_ptr<lane::Mapping> mapping_;
  Buffer pinned_;

  std::deque<Taken> taken_;
  uint64_t taken_bytes_ = 0;
  uint64_t answered_ = 0;
  uint64_t refusals_ = 0;
};

}  // namespace attnd::server
