// A request's way to the engine, from gRPC or a lane: it is prescanned, given memory, parsed, and then waits its turn.
// All of these throw Refused or Abandoned.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "attnd/common/on_exit.h"
#include "attnd/runtime/engine.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/admission/cost.h"
#include "attnd/server/admission/fair_queue.h"
#include "attnd/server/admission/memory_budget.h"
#include "attnd/server/admission/wire.h"
#include "attnd/server/base/status.h"
#include "attnd/server/telemetry/metrics.h"

namespace attnd::server {

// A stream or a lane is not read while its unanswered steps hold this much of the budget.
constexpr uint64_t kPipelinedBytes = 64U << 20;

// A request that has been received. It must outlive the message that is parsed from it.
struct Arrival {
  Arrival(Caller& from, uint64_t size) : caller(from), bytes(size) {}

  Caller& caller;
  uint64_t bytes;  // as limits.message_bytes counts them
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  Handle handle{};  // if it has one
  uint64_t parsed_bytes = 0;
  MemoryBudget::Share share;  // for the parsed message, and at first for what it is likely to need besides
};

// Or a cache read.
struct SubmittedStep {
  MemoryBudget::Share share;  // first, so that it is given back after the memory
  Pending pending;
  std::chrono::steady_clock::time_point arrived;
};

class Admission {
 public:
  Admission(Engine& engine, Metrics& metrics, uint64_t queued_bytes, std::function<void()> on_shortage);

  Engine& engine() const { return engine_; }
  const Description& description() const { return description_; }
  // As in DescribeResponse.
  uint64_t instance() const { return instance_; }
  Metrics& metrics() const { return metrics_; }

  // `bytes` is a grpc::ByteBuffer or a std::string, and is freed.
  void parse(Arrival& arrival, auto& bytes, google::protobuf::Message& request) {
    const OnExit tell([&] { arrival.caller.on_parsed(); });
    make_room_to_parse(arrival, prescan(bytes, request, description_.limits));
    server::parse(bytes, request);
  }

  // Takes `bytes` more for the parsed request's work and reply.
  MemoryBudget::Share make_room(Arrival& arrival, uint64_t bytes);

  SubmittedStep submit(Arrival& arrival, uint64_t call, const Step& step);
  SubmittedStep submit(Arrival& arrival, const CacheRead& read);
  // Calls `change`, which copies or frees the sequences' page tables that many times, when it is its turn.
  void take_turn(Arrival& arrival, std::span<const SequenceId> sequences, uint64_t times,
                 const std::function<void()>& change);
  // The same for a call that may wait for pages to be copied, and so must not keep its turn while it runs.
  void await_turn(Arrival& arrival, std::span<const uint32_t> lengths, uint64_t times = 1);
  // In layer 0.
  std::vector<uint32_t> lengths_of(const Arrival& arrival, std::span<const SequenceId> sequences) const {
    return engine_.lengths(arrival.handle, 0, sequences);
  }
  // Waits for a step's results, and records its times. Throws EngineError.
  const Outputs& finish(SubmittedStep& step) const;

  void require_valid(const auto& work) const {
    if (const Objection objection = validate(work, description_.cache, description_.limits)) throw Refused(*objection);
  }
  void require_fits(const char* what, uint64_t bytes) const;

  // Drains the engine. The second is for calls that the engine would still take.
  void drain();
  void require_serving() const;

 private:
  void make_room_to_parse(Arrival& arrival, const Prescanned& prescanned);
  void wait_for_room(Arrival& arrival, uint64_t bytes, uint64_t waiting_bytes);
  Result<uint32_t> tend(Arrival& arrival);
  void run_in_turn(Arrival& arrival, std::chrono::nanoseconds time, const std::function<void()>& change);
  SubmittedStep submit_work(Arrival& arrival, const Cost& cost, uint64_t reply_bytes, const auto& work, auto call,
                            auto start);

  Engine& engine_;
  const Description description_;
  const uint64_t instance_;
  Metrics& metrics_;
  MemoryBudget budget_;
  FairQueue fair_queue_;
  std::atomic<bool> is_draining_ = false;
};

}  // namespace attnd::server
