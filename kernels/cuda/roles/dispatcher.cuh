// The dispatcher: a warp that turns each command into the block's tasks, and runs ahead of the roles that do them.
#pragma once

#include <cstddef>

#include "attnd/kernels/abi/late_position.h"
#include "attnd/kernels/cuda/block/shared.cuh"
#include "attnd/kernels/cuda/roles/watchdog.cuh"

namespace attnd::cuda {

template <typename V>
class Dispatcher {
 public:
  ATTND_DEVICE Dispatcher(const Launch& launch, TaskQueue& queue) : launch_(launch), queue_(queue) {}

  ATTND_DEVICE void run() {
    number_ = launch_.is_single ? launch_.single.number : load_relaxed_gpu(launch_.relay->first_command);
    for (; await_command(); ++number_) {
      const uint32_t after = field(offsetof(abi::Command, after));
      while (after != 0 && !launch_.is_single && !is_complete(*launch_.relay, number_ - after)) {
      }
      for (uint32_t index = blockIdx.x; index != abi::kNone;) index = dispatch(index);
    }
    Task& task = queue_.claim(tasks_);
    if (lane() == 0) task.ends_launch = true;
    task.posted.arrive_as_warp();
  }

 private:
  // False if the kernel is leaving, which it does only when every command that was relayed is complete.
  ATTND_DEVICE bool await_command() {
    if (launch_.is_single) {
      command_word_ = reinterpret_cast<const uint32_t*>(&launch_.single.command)[lane()];
      return number_ == launch_.single.number;
    }
    const Relay& relay = *launch_.relay;
    while (true) {
      const uint64_t parks = load_relaxed_gpu(relay.parks);
      const uint64_t word = load_acquire_gpu(relay.slots[number_ % abi::kRingSlots].words[lane()]);
      command_word_ = static_cast<uint32_t>(word);
      if (__all_sync(kAllLanes, abi::has_tag(word, number_))) return true;
      if (__any_sync(kAllLanes, parks == launch_.number)) return false;
    }
  }

  // Posts one item of the command, and returns the block's next.
  ATTND_DEVICE uint32_t dispatch(uint32_t index) {
    Task& task = queue_.claim(tasks_++);
    abi::Item& item = task.item;
    const uint32_t plan = field(offsetof(abi::Command, plan));
    if (const uint32_t bytes = field(offsetof(abi::Command, upload_bytes)); bytes == 0) {
      put_word(item, item_word(plan + index * sizeof(abi::Item), /*is_first=*/index == blockIdx.x));
    } else {
      first_item_offset_ = abi::kNone;
      if (lane() == 0) item = abi::upload_item({.plan = plan, .upload_bytes = bytes}, blockIdx.x, gridDim.x);
    }
    __syncwarp();

    static_assert(offsetof(abi::Command, step) == 0);
    if (item.step == 0) {
      put_word(task.step, command_word_);
    } else {
      const uint32_t steps = field(offsetof(abi::Command, more_steps));
      put_word(task.step, fetch_word<abi::StepArgs>(steps + (item.step - 1) * sizeof(abi::StepArgs)));
    }

    __syncwarp();
    if (lane() == 0 && item.op != abi::Op::kNothing && task.step.positions != nullptr) place_late(task);
    __syncwarp();

    const uint32_t next = item.next;
    const Owner owner = choose_owner(item);
    if (lane() == 0) {
      task.command = number_;
      task.plan = plan;
      task.owner = owner;
      task.tiles_before = tiles_;
      task.ends_command = next == abi::kNone;
      task.ends_launch = false;
    }
    if (item.op == abi::Op::kAttend) tiles_ = (tiles_ + tiles_of<V>(item)) % kTileCycle;
    if (!item.appends) task.appended.arrive_as_warp(kWarps);
    task.posted.arrive_as_warp();
    return next;
  }

  ATTND_DEVICE void place_late(Task& task) const {
    abi::Item& item = task.item;
    if (abi::move_to(item, __ldcg(task.step.positions + item.token), V::kTileTokens)) return;
    store_relaxed_sys(launch_.ring->acknowledgements[number_ % abi::kRingSlots].stray, abi::stray(number_, item.token));
  }

  // The consumers take turns, so that one loads its queries and writes its results while the other streams. A merge
  // waits for other blocks, so after a narrow item it leaves the consumer whose turn is next free for the next command.
  ATTND_DEVICE Owner choose_owner(const abi::Item& item) {
    if (item.op == abi::Op::kAttend) after_wide_ = item.queries > abi::kNarrowQueries;
    if (item.op == abi::Op::kAttend && after_wide_) return kBoth;
    const bool stays = item.op == abi::Op::kNothing || (item.op == abi::Op::kMerge && !after_wide_);
    if (!stays) last_owner_ ^= 1;
    return last_owner_;
  }

  ATTND_DEVICE uint32_t field(size_t offset) const { return from_lane(command_word_, offset / sizeof(uint32_t)); }

  // Each lane writes its word of a struct.
  template <typename T>
  static ATTND_DEVICE void put_word(T& to, uint32_t word) {
    if (lane() < sizeof(T) / sizeof(word)) reinterpret_cast<volatile uint32_t*>(&to)[lane()] = word;
  }

  template <typename T>
  ATTND_DEVICE uint32_t fetch_word(uint32_t arena_offset) const {
    const auto* words = reinterpret_cast<const uint32_t*>(launch_.arena + arena_offset);
    return lane() < sizeof(T) / sizeof(*words) ? __ldcg(words + lane()) : 0;
  }

  // A token's layers share a plan, so keeping its first item saves each of them a trip to L2.
  ATTND_DEVICE uint32_t item_word(uint32_t arena_offset, bool is_first) {
    if (!is_first) return fetch_word<abi::Item>(arena_offset);
    if (first_item_offset_ != arena_offset) first_item_word_ = fetch_word<abi::Item>(arena_offset);
    first_item_offset_ = arena_offset;
    return first_item_word_;
  }

  const Launch& launch_;
  TaskQueue& queue_;
  uint64_t number_;
  uint32_t command_word_;  // this lane's
  uint32_t first_item_word_;
  uint32_t first_item_offset_ = abi::kNone;
  uint32_t tasks_ = 0;
  uint32_t tiles_ = 0;
  Owner last_owner_ = 1;
  bool after_wide_ = false;
};

}  // namespace attnd::cuda
