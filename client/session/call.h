// One of a session's calls, from when it is queued until its caller lets go of the answer.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "attnd/client/channel/connection.h"
#include "attnd/client/session/failed_appends.h"

namespace attnd::client {

// The sequences that a call changes or reads: in one layer, or in all.
struct Footprint {
  std::optional<uint32_t> layer;
  std::vector<uint64_t> sequences;  // sorted

  bool overlaps(const Footprint& other) const;
  bool shares_a_sequence(const Footprint& other) const;
};

struct Call {
  template <typename Request>
  Call(std::unique_ptr<Request> from, std::unique_ptr<Message> to) : reply(std::move(to)) {
    if constexpr (requires { from->set_call(0); }) {
      set_number = [](Message& message, uint64_t call) { static_cast<Request&>(message).set_call(call); };
    }
    describe(*from);
    request = std::move(from);
  }

  // Whether running this step would leave the daemon unable to repeat the earlier one's results.
  bool spoils(const Call& earlier, const Layers& layers, bool may_use_scheduler_pages) const;
  // Whether it is an append to a layer that has a window or chunks.
  bool frees_pages(const Layers& layers) const;
  bool differs_if_repeated() const {
    return kind == Kind::kFork || kind == Kind::kAdopt || kind == Kind::kKeepPaths || (kind == Kind::kStep && changes);
  }
  // Whether the two ask for the same, whatever their numbers.
  bool is_same_as(Call& other);

  std::unique_ptr<Message> request;  // until it is answered
  std::unique_ptr<Message> reply;
  void (*set_number)(Message&, uint64_t) = nullptr;  // null if the request takes none
  Step* step = nullptr;                              // the request, if it is one
  enum class Kind : uint8_t { kOther, kStep, kFork, kAdopt, kKeepPaths, kRelease, kClose } kind = Kind::kOther;
  Footprint footprint;
  bool changes = false;           // its footprint
  std::vector<uint64_t> at_end;   // the sequences of the rows that have no position
  bool is_owed = false;           // nobody waits for it, so it is never given up
  std::shared_ptr<Call> only_if;  // it is dropped unless that one has taken effect

  // The rest is the queue's, under its lock.
  uint64_t place = 0;
  uint64_t number = 0;               // of its latest attempt
  std::optional<bool> was_accepted;  // if the daemon is known to have decided that attempt
  int losses = 0;
  std::vector<uint64_t> guarded;              // once a step is given up: the sequences whose next row needs a position
  uint64_t known_at = FailedAppends::kNever;  // the place from which the caller no longer counts on it
  bool is_done = false;
  std::exception_ptr failure;

 private:
  void describe(Step& from);
  void describe(const v1::ForkRequest& fork);
  void describe(const v1::AdoptRequest& adopt);
  void describe(const v1::KeepPathsRequest& keep);
  void describe(const v1::ReleaseRequest& release);
  void describe(const v1::TruncateRequest& truncate);
  void describe(const v1::CloseRequest& /*close*/) { kind = Kind::kClose; }
  void describe(const Message& /*other*/) {}
};

}  // namespace attnd::client
