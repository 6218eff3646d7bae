#include "attnd/server/admission/admission.h"

#include "attnd/common/random.h"
#include "attnd/runtime/cache/sequence.h"
#include "attnd/runtime/refuse.h"
#include "attnd/server/base/status.h"

namespace attnd::server {
namespace {

// A request this large takes long enough to parse that it is worth asking whether its caller is still there.
constexpr uint64_t kSlowBytes = 1 << 20;

}  // namespace

Admission::Admission(Engine& engine, Metrics& metrics, uint64_t queued_bytes, std::function<void()> on_shortage)
    : engine_(engine),
      description_(engine.describe()),
      instance_(random_word()),
      metrics_(metrics),
      budget_(queued_bytes, std::move(on_shortage)),
      fair_queue_(engine) {
  metrics.add_gauge("attnd_queued_bytes", "Memory that parsed requests, their work and their replies hold.",
                    [this] { return budget_.used_bytes(); });
  metrics.add_gauge("attnd_waiting_steps", "Steps that wait for their turn at the backend.",
                    [this] { return fair_queue_.waiting(); });
}

// Most steps go on to stage about twice their size, and it is cheaper to wait for that before they are parsed.
void Admission::make_room_to_parse(Arrival& arrival, const Prescanned& prescanned) {
  arrival.handle = prescanned.handle;
  arrival.parsed_bytes = arrival.bytes + prescanned.list_bytes;
  const uint64_t likely = arrival.parsed_bytes + 2 * arrival.bytes;
  if (budget_.try_resize(arrival.share, likely, arrival.caller)) return;
  require_fits("the request", arrival.bytes);
  wait_for_room(arrival, likely, arrival.bytes);
}

MemoryBudget::Share Admission::make_room(Arrival& arrival, uint64_t bytes) {
  const uint64_t all = arrival.parsed_bytes + bytes;
  if (!budget_.try_resize(arrival.share, all, arrival.caller)) wait_for_room(arrival, all, arrival.parsed_bytes);
  return arrival.share.split(bytes);
}

void Admission::wait_for_room(Arrival& arrival, uint64_t bytes, uint64_t waiting_bytes) {
  arrival.caller.catch_up(kCallerCheckInterval);
  budget_.wait(arrival.share, bytes, waiting_bytes, arrival.caller, [&] { std::ignore = tend(arrival); });
}

// What a request needs done while it waits. It renews the lease, and gives the refusal that any call would now get.
Result<uint32_t> Admission::tend(Arrival& arrival) {
  if (arrival.caller.is_gone()) throw Abandoned();
  arrival.caller.catch_up({});
  return engine_.release(arrival.handle, {});
}

// What is left to the engine is estimated here, from the lengths as they are now.
SubmittedStep Admission::submit(Arrival& arrival, uint64_t call, const Step& step) {
  Step estimate = step;
  std::vector<Row> rows;
  if (std::ranges::any_of(step.rows, &Row::at_end)) {
    std::vector<SequenceId> ids(step.rows.size());
    std::ranges::transform(step.rows, ids.begin(), &Row::sequence);
    const std::vector<uint32_t> lengths = engine_.lengths(arrival.handle, step.layer, ids);
    rows.assign(step.rows.begin(), step.rows.end());
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].at_end) rows[i].position = position_at_end(rows[i], lengths[i], step.k.has_value());
    }
    estimate.rows = rows;
  }
  return submit_work(arrival, cost_of(estimate, description_),
                     step.q || step.k ? reply_bytes(outputs_of(step, description_.cache)) : 0, step,
                     CallId(arrival.handle, call), &Engine::submit);
}

SubmittedStep Admission::submit(Arrival& arrival, const CacheRead& read) {
  CacheRead estimate = read;
  if (read.to_end) {
    const uint32_t length = engine_.lengths(arrival.handle, read.layer, {&read.sequence, 1}).front();
    estimate.tokens = length - std::min(length, read.position);
  }
  return submit_work(arrival, cost_of(estimate, description_), reply_bytes(outputs_of(estimate, description_.cache)),
                     read, arrival.handle, &Engine::read_cache);
}

void Admission::take_turn(Arrival& arrival, std::span<const SequenceId> sequences, uint64_t times,
                          const std::function<void()>& change) {
  if (sequences.empty()) return change();  // so a lease is renewed at once
  run_in_turn(arrival, time_for_tables(lengths_of(arrival, sequences), times, description_), change);
}

void Admission::await_turn(Arrival& arrival, std::span<const uint32_t> lengths, uint64_t times) {
  run_in_turn(arrival, time_for_tables(lengths, times, description_), [] {});
}

void Admission::run_in_turn(Arrival& arrival, std::chrono::nanoseconds time, const std::function<void()>& change) {
  const auto on_wait = [&] { accepted(tend(arrival)); };
  fair_queue_.take(arrival.handle, time, std::cref(on_wait), [&] {
    change();
    return std::optional<uint64_t>();
  });
}

// The engine checks what it is given, so that is done here only for work that would otherwise wait for its refusal.
SubmittedStep Admission::submit_work(Arrival& arrival, const Cost& cost, uint64_t reply_bytes, const auto& work,
                                     auto call, auto start) {
  bool is_checked = false;
  const auto check_once = [&] {
    if (std::exchange(is_checked, true)) return;
    require_valid(work);
    require_fits("the request", arrival.bytes);
    require_fits("the reply", reply_bytes);
    accepted(engine_.check(call, work));
  };
  // The engine limits the tensors alone, so a message that its other fields push over the limit is refused here.
  if (std::max(arrival.bytes, reply_bytes) > description_.limits.message_bytes ||
      !budget_.try_resize(arrival.share, arrival.parsed_bytes + cost.bytes, arrival.caller)) {
    check_once();
  }
  MemoryBudget::Share share = make_room(arrival, cost.bytes);

  // The check is what waits for copies between the tiers, while others can still have their turns.
  if (description_.cache.host_bytes > 0) check_once();
  if (arrival.bytes >= kSlowBytes && arrival.caller.is_gone()) throw Abandoned();
  const auto on_wait = [&] {
    check_once();
    accepted(tend(arrival));
  };
  std::optional<Pending> pending;
  const auto submit = [&] { return std::optional(pending.emplace(accepted((engine_.*start)(call, work))).number()); };
  fair_queue_.take(arrival.handle, cost.time, std::cref(on_wait), std::cref(submit));
  return {std::move(share), *std::move(pending), arrival.time};
}

const Outputs& Admission::finish(SubmittedStep& step) const {
  const Outputs& outputs = step.pending.wait();
  metrics_.observe(step.arrived, step.pending.times());
  return outputs;
}

void Admission::drain() {
  is_draining_ = true;
  engine_.drain();
}

void Admission::require_serving() const {
  if (is_draining_) throw Refused(refuse(Reason::kDraining, "the daemon is shutting down, and takes no new work"));
}

void Admission::require_fits(const char* what, uint64_t bytes) const {
  if (bytes <= description_.limits.message_bytes) return;
  throw Refused(refuse(Reason::kOverLimit, "{} takes {} bytes, but limits.message_bytes allows {}", what, bytes,
                       description_.limits.message_bytes));
}

}  // namespace attnd::server
