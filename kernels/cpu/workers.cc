#include "attnd/kernels/cpu/workers.h"

#include <algorithm>
#include <cstring>
#include <system_error>

#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/abi/late_position.h"
#include "attnd/kernels/abi/ring_access.h"
#include "attnd/kernels/cpu/attention/attention.h"
#include "attnd/kernels/cpu/attention/cache.h"

namespace attnd::cpu {

Workers::Workers(const BackendConfig& config, abi::Geometry geometry, abi::Ring& ring, std::byte* pool,
                 const std::byte* host_arena)
    : layouts_(config.layouts),
      partial_floats_(partial_floats(std::ranges::max(layouts_, {}, &abi::PoolLayout::v_dim).v_dim)),
      geometry_(geometry),
      first_command_(config.first_command),
      ring_(ring),
      pool_(pool),
      host_arena_(host_arena),
      arena_(abi::kArenaBytes),
      partials_(sizeof(float) * partial_floats_ * geometry.partials() * abi::kCommandSlots),
      flags_(sizeof(uint64_t) * geometry.partials() * abi::kCommandSlots),
      workspaces_(sizeof(Workspace) * geometry.blocks),
      taken_(first_command_) {
  abi::reset(ring_, first_command_);
  if (config.poison) partials_.poison(0, partials_.bytes());
  try {
    for (uint32_t block = 0; block < geometry.blocks; ++block) threads_.emplace_back(&Workers::work, this, block);
  } catch (const std::system_error& error) {
    const std::string limit = limit_on_threads();  // while the others still count against it
    stop();
    throw std::system_error(error.code(),
                            "cannot start " + std::to_string(geometry.blocks) + " worker threads under " + limit);
  }
}

void Workers::wake() {
  published_.ring();
  if (!aborted()) return;
  flagged_.ring();
  acknowledged_.ring();
}

void Workers::await(uint64_t number, std::chrono::nanoseconds limit) {
  acknowledged_.wait_for(limit, [&] { return abi::is_complete(ring_, number); });
}

void Workers::join_if_aborted() {
  if (!aborted()) return;
  wake();
  std::call_once(joined_, [&] { std::ranges::for_each(threads_, &std::thread::join); });
}

void Workers::stop() {
  abi::set_control(ring_, abi::Control::kAbort);
  join_if_aborted();
}

bool Workers::aborted() const { return abi::control(ring_) == abi::Control::kAbort; }

void Workers::work(uint32_t block) {
  for (uint64_t number = first_command_; const auto command = take(number); ++number) {
    command->upload_bytes != abi::kNone ? upload(*command, block) : run_plan(*command, number, block);
    if (aborted()) return;

    // The chain of additions hands every block's writes to the last one, whose acknowledgement releases them.
    std::atomic<uint32_t>& arrivals = arrivals_[number % abi::kCommandSlots];
    if (++arrivals == geometry_.blocks) {
      arrivals = 0;
      abi::acknowledge(ring_, number);
      acknowledged_.ring();
    }
  }
}

// Returns the command once it may start, or nothing on an abort. A sleeping thread holds nothing that leaving would
// give back, so kLeave is the same as kHold. Under either, a command that one block has begun is run by all.
std::optional<abi::Command> Workers::take(uint64_t number) {
  std::optional<abi::Command> command;
  published_.wait([&] {
    if (number < taken_ || abi::control(ring_) == abi::Control::kRun) command = abi::try_fetch(ring_, number);
    if (command) taken_ = std::max(taken_, number + 1);
    return command || aborted();
  });
  if (command && command->after != 0 && command->after <= number - first_command_) {
    acknowledged_.wait([&] { return abi::is_complete(ring_, number - command->after) || aborted(); });
  }
  return aborted() ? std::nullopt : command;
}

void Workers::upload(const abi::Command& command, uint32_t block) {
  const abi::Item share =
      abi::upload_item(command.plan, command.upload_bytes, command.patches, block, geometry_.blocks);
  std::memcpy(arena_.at(share.begin), host_arena_ + share.begin, share.end - share.begin);
  for (const abi::Patch patch :
       std::span(reinterpret_cast<const abi::Patch*>(host_arena_ + share.table), share.pieces)) {
    *arena_.at<uint32_t>(patch.offset) = patch.page;
  }
}

void Workers::run_plan(const abi::Command& command, uint64_t number, uint32_t block) {
  const auto* items = arena_.at<abi::Item>(command.plan);
  const auto* more_steps = arena_.at<abi::StepArgs>(command.more_steps);
  for (uint32_t index = block; index != abi::kNone && !aborted(); index = items[index].next) {
    abi::Item item = items[index];
    const abi::StepArgs& step = item.step == 0 ? command.step : more_steps[item.step - 1];
    const bool is_late = step.positions != nullptr && item.op != abi::Op::kNothing;
    if (is_late && !abi::move_to(item, step.positions[item.token], kTileTokens)) {
      abi::report_stray(ring_, number, item.token);
    }
    Task task{item,
              step,
              layouts_[step.layer_group],
              pool_,
              arena_.at<uint32_t>(command.plan),
              arena_.at<float>(step.constants)};
    task.wide_vectors = &ring_.wide_vectors;
    run_item(task, number, workspaces_.at<Workspace>()[block]);
  }
}

void Workers::run_item(const Task& task, uint64_t number, Workspace& work) {
  const abi::Item& item = task.item;
  const size_t scratch = number % abi::kCommandSlots * geometry_.partials();
  float* partials = partials_.at<float>() + scratch * partial_floats_;
  const auto flag = [&](uint32_t i) {  // of the item's partial results, line by line
    const uint32_t partial = item.partial + i / item.queries * item.stride + i % item.queries;
    return std::atomic_ref(flags_.at<uint64_t>()[scratch + partial]);
  };

  switch (item.op) {
    case abi::Op::kAttend:
      attend(task, partials, work);
      if (item.partial == abi::kNone) break;
      for (uint32_t i = 0; i < abi::results_of(item) * item.queries; ++i) flag(i) = number + 1;
      flagged_.ring();
      break;
    case abi::Op::kMerge:
      for (uint32_t i = 0; i < item.pieces * item.queries; ++i) {
        flagged_.wait([&] { return flag(i) == number + 1 || aborted(); });
      }
      if (!aborted()) merge(task, partials);
      break;
    case abi::Op::kAppend: append(task, {item.begin, item.end}, {0, task.layout.kv_heads}); break;
    case abi::Op::kRead: read(task, {item.begin, item.end}, {0, task.layout.kv_heads}); break;
    case abi::Op::kCopyPage: copy_page(task); break;
    case abi::Op::kCopySlots: copy_slots(task); break;
    case abi::Op::kNothing:
    case abi::Op::kUpload:
    case abi::Op::kZero:
    case abi::Op::kPoison: break;
  }
}

}  // namespace attnd::cpu
