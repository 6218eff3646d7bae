#include "attnd/runtime/queue/ring_writer.h"

#include <algorithm>

#include "attnd/kernels/abi/ring_access.h"

namespace attnd {

RingWriter::RingWriter(abi::Ring& ring, std::byte* arena, std::span<const LayerPlace> places, uint64_t first_command)
    : ring_(ring),
      places_(places),
      arena_(arena),
      hints_(places),
      oldest_(first_command),
      next_(first_command),
      last_on_layer_(places.size()) {}

uint64_t RingWriter::tiles_in_flight() const {
  uint64_t tiles = 0;
  for (uint64_t number = oldest_; number < next_; ++number) tiles += tiles_[number % abi::kCommandSlots];
  return tiles;
}

void RingWriter::retire() {
  while (!is_idle() && abi::is_complete(ring_, oldest_)) ++oldest_;
}

bool RingWriter::try_send(Plan& plan, std::span<Job* const> jobs, bool looks_ahead) {
  if (!has_room()) return false;
  size_t most_bytes = (arena_.holds(plan) ? 0 : plan.bytes()) + 3 * size_t{abi::kArenaAlignment};
  for (const Job* job : jobs) {
    most_bytes += sizeof(abi::StepArgs) + job->constants.size() * sizeof(float) + abi::kArenaAlignment;
  }
  if (!arena_.has_room(most_bytes)) {
    if (!is_idle()) return false;
    clear_arena();
  }

  abi::Command command = {.plan = arena_.place(plan)};
  if (looks_ahead) command.guess = hints_.after(jobs.front()->layer, command.plan);
  std::vector<abi::StepArgs> more_steps;
  for (const Job* job : jobs) {
    abi::StepArgs& args = job == jobs.front() ? command.step : more_steps.emplace_back();
    args = job->args;
    args.layer = places_[job->layer].index;
    args.layer_group = plan.layer_group;
    if (!plan.appends) args.k = args.v = nullptr;
    if (!plan.attends || job != jobs.front()) args.staged_tokens = 0;
    args.constants = arena_.place(job->constants);
  }
  command.more_steps = arena_.place(std::as_bytes(std::span(more_steps)));
  // A patch cannot overtake the upload of its table, which the command after that one has made every block wait for.
  if (const Arena::Upload unsent = arena_.take_unsent(); unsent.bytes > 0) {
    publish({.patches = unsent.patches, .plan = unsent.offset, .upload_bytes = unsent.bytes}, last_clearing_, 0);
    last_for_all_ = next_;
  }

  uint64_t needs = plan.touches_every_layer ? next_ : last_for_all_;
  for (const Job* job : jobs) needs = std::max(needs, last_on_layer_[job->layer]);
  publish(command, needs, plan.tiles);
  for (const Job* job : jobs) last_on_layer_[job->layer] = next_;
  if (plan.touches_every_layer) last_for_all_ = next_;
  return true;
}

// The backend may still be reading the plan of the last guess. An empty upload stops that before a real one begins.
void RingWriter::clear_arena() {
  arena_.clear();
  hints_.forget();
  publish({.patches = 0, .upload_bytes = 0}, 0, 0);
  last_clearing_ = next_;
}

void RingWriter::publish(abi::Command command, uint64_t needs, uint64_t tiles) {
  command.after = needs > oldest_ ? next_ + 1 - needs : 0;
  tiles_[next_ % abi::kCommandSlots] = tiles;
  abi::publish(ring_, next_++, command);
}

}  // namespace attnd
