// The dispatcher: a warp that turns each command into the block's tasks, and runs ahead of the roles that do them.
#pragma once

#include "attnd/kernels/abi/late_position.h"
#include "attnd/kernels/cuda/attention/block/merge_offers.cuh"
#include "attnd/kernels/cuda/attention/block/timeline.cuh"
#include "attnd/kernels/cuda/resident/prefetcher.cuh"
#include "attnd/kernels/cuda/resident/relay_reader.cuh"
#include "attnd/kernels/cuda/resident/watchdog.cuh"

namespace attnd::cuda {

template <typename V>
class Dispatcher {
 public:
  ATTND_DEVICE Dispatcher(const Launch& launch, Shared<V>& shared)
      : launch_(launch), queue_(shared.queue), command_(launch), prefetcher_(launch, shared) {}

  ATTND_DEVICE void run() {
    for (abi::Guess guess; command_.await([&] { look_ahead(guess); }); command_.move_on()) {
      guessed_tiles_ += prefetcher_.stop();
      const uint32_t after = ATTND_FIELD(command_, after);
      while (after != 0 && !launch_.is_single && !is_complete(*launch_.relay, command_.number() - after)) {
      }
      is_idle_ = queue_.is_done_before(tasks_);
      if (launch_.is_single && !is_upload()) [[unlikely]] {
        dispatch_on_shared_gpu();
      } else {
        for (uint32_t index = blockIdx.x; index != abi::kNone;) index = dispatch</*kSharesGpu=*/false>(index);
      }
      if (!is_upload()) guessed_tiles_ = 0;  // it may have written to them
      guess = ATTND_FIELD(command_, guess);
    }
    prefetcher_.stop();
    prefetcher_.await_landing();
    queue_.end_launch(tasks_);
  }

 private:
  // Which merges the block runs, in a launch of one command. In a resident launch, each has its own.
  enum class Merges { kOwn, kUndecided, kAnyOffered };
  // The index of an item that does nothing but end the command.
  static constexpr uint32_t kClosingItem = abi::kNone - 1;

  ATTND_DEVICE MergeOffers offers() const { return MergeOffers(launch_.relay->board); }

  ATTND_DEVICE void dispatch_on_shared_gpu() {
    merges_ = offers().start() ? Merges::kAnyOffered : Merges::kUndecided;
    for (uint32_t index = blockIdx.x; index != abi::kNone;) {
      index = dispatch</*kSharesGpu=*/true>(index);
      if (index == abi::kNone && merges_ == Merges::kAnyOffered) index = take_offer();
    }
  }

  // For the block's first merge, which is not yet posted.
  ATTND_DEVICE void keep_or_offer(abi::Item& item, uint32_t index) {
    merges_ = Merges::kOwn;
    if (!offers().keeps(index, queue_, tasks_ - 1) && lane() == 0) item.op = abi::Op::kNothing, item.next = abi::kNone;
    __syncwarp();
  }

  ATTND_DEVICE uint32_t take_offer() {
    if (const uint32_t first = offers().take(); first != abi::kNone) return first;
    merges_ = Merges::kOwn;
    return kClosingItem;
  }

  ATTND_DEVICE void look_ahead(abi::Guess& guess) {
    if (guess.plan != abi::kNone && command_.finds_all_idle()) {
      prefetcher_.start(guess, tiles_);
      guess = {};
    }
    prefetcher_.advance();
  }

  // Posts one item of the command, and returns the block's next.
  template <bool kSharesGpu>
  ATTND_DEVICE uint32_t dispatch(uint32_t index) {
    Task& task = queue_.claim(tasks_++);
    abi::Item& item = task.item;
    const uint32_t plan = ATTND_FIELD(command_, plan);
    if (kSharesGpu && index == kClosingItem) {
      if (lane() == 0) item = {};
    } else if (const uint32_t bytes = ATTND_FIELD(command_, upload_bytes); bytes == abi::kNone) {
      put_word(item, item_word(plan + index * sizeof(abi::Item), /*is_first=*/index == blockIdx.x));
    } else {
      first_item_offset_ = abi::kNone;
      const uint32_t patches = ATTND_FIELD(command_, patches);
      if (lane() == 0) item = abi::upload_item(plan, bytes, patches, blockIdx.x, gridDim.x);
    }
    __syncwarp();
    if (kSharesGpu && merges_ == Merges::kUndecided && item.op == abi::Op::kMerge) keep_or_offer(item, index);

    static_assert(offsetof(abi::Command, step) == 0);
    if (item.step == 0) {
      put_word(task.step, command_.word());
    } else {
      const uint32_t steps = ATTND_FIELD(command_, more_steps);
      put_word(task.step, fetch_word<abi::StepArgs>(steps + (item.step - 1) * sizeof(abi::StepArgs)));
    }

    __syncwarp();
    if (lane() == 0 && item.op != abi::Op::kNothing && task.step.positions != nullptr) place_late(task);
    __syncwarp();

    const uint32_t next = item.next;
    const Owner owner = owners_.choose<V>(item);
    const uint32_t tiles = item.op == abi::Op::kAttend ? tiles_of<V>(item) : 0;
    if (borrows_slots<V>(item)) guessed_tiles_ = 0;  // its tiles go to other slots
    if (lane() == 0) {
      task.command = command_.number();
      task.plan = plan;
      task.owner = owner;
      // If the other consumer appends, neither q nor the outputs wait for that. But it may have an earlier task.
      task.appender = V::kSplitsColumns ? 1 : is_idle_ ? owner ^ 1 : owner;
      task.tiles_before = tiles_;
      task.guessed_tiles = guessed_tiles_;
      task.prefetch_parity = prefetcher_.parity();
      task.starts_command = index == blockIdx.x;
      task.ends_command = next == abi::kNone && !(kSharesGpu && merges_ == Merges::kAnyOffered);
      task.ends_launch = false;
    }
    is_idle_ = false;
    tiles_ = (tiles_ + tiles) % kTileCycle;
    guessed_tiles_ -= min(tiles, guessed_tiles_);
    if (!item.appends) task.appended.arrive_as_warp(kWarps);
    task.posted.arrive_as_warp();
    if (index == blockIdx.x) mark<V>(launch_, abi::kPosted);
    return next;
  }

  ATTND_DEVICE void place_late(Task& task) const {
    abi::Item& item = task.item;
    if (abi::move_to(item, __ldcg(task.step.positions + item.token), V::kTileTokens)) return;
    store_relaxed_sys(launch_.ring->acknowledgements[command_.number() % abi::kCommandSlots].stray,
                      abi::stray(command_.number(), item.token));
  }

  ATTND_DEVICE bool is_upload() const { return ATTND_FIELD(command_, upload_bytes) != abi::kNone; }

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
  RelayReader command_;
  Prefetcher<V> prefetcher_;
  uint32_t first_item_word_;
  uint32_t first_item_offset_ = abi::kNone;
  uint32_t tasks_ = 0;
  uint32_t tiles_ = 0;
  uint32_t guessed_tiles_ = 0;  // of those to come
  OwnerChooser owners_;
  Merges merges_ = Merges::kOwn;
  bool is_idle_;  // the block has no task before the next
};

}  // namespace attnd::cuda
