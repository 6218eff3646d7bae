// The launched kernel's dispatcher: a warp that turns the plan into the block's tasks.
//
// Other kernels may hold some SMs, so a block waits only for blocks that it knows to be running. Appends go to
// whichever block asks for them, and merges as MergeOffers says.
#pragma once

#include "attnd/kernels/cuda/attention/block/merge_offers.cuh"
#include "attnd/kernels/cuda/launched/deadline.cuh"
#include "attnd/kernels/cuda/launched/dry_runs.cuh"
#include "attnd/kernels/cuda/ptx/ordering.cuh"

namespace attnd::cuda {

template <typename V>
class PlanDispatcher {
 public:
  ATTND_DEVICE PlanDispatcher(const ViewLaunch& launch, TaskQueue& queue)
      : launch_(launch), plan_(*reinterpret_cast<const abi::PlanHeader*>(launch.arena)), queue_(queue) {}

  ATTND_DEVICE void run() {
    const MergeOffers offers(launch_.counters->board);
    // These are all in flight together.
    const uint32_t first_item = item_word(blockIdx.x);
    const bool is_void = plan_.tokens > launch_.views.tokens;
    const bool has_appends = plan_.appends != 0 && launch_.step.k != nullptr;
    const bool started_last = offers.start();

    if (started_last && lane() == 0) launch_.counters->tickets.count = 0;
    if (!is_void) {
      if (has_appends) share_appends();
      for (uint32_t next = post(first_item); next != abi::kNone;) next = post(item_word(next));
      if (blockIdx.x < plan_.merges && offers.keeps(blockIdx.x, queue_, tasks_)) post_merges(blockIdx.x);
      if (started_last && plan_.merges != 0) {
        for (uint32_t first = offers.take(); first != abi::kNone; first = offers.take()) post_merges(first);
      }
      if (has_appends) leave_appends();
    }
    queue_.end_launch(tasks_);
  }

 private:
  // Takes an item for each consumer at a time, and returns once all blocks' are in the pool.
  ATTND_DEVICE void share_appends() {
    Counters& counters = *launch_.counters;
    const Deadline deadline;
    while (true) {
      const uint32_t first = kConsumers * uniform(lane() == 0 ? increment_relaxed_gpu(counters.append_turns) : 0);
      if (first >= plan_.appends) break;
      const uint32_t count = min(plan_.appends - first, kConsumers);
      for (uint32_t i = 0; i < count; ++i) post(item_word(plan_.first_append + first + i));
      while (!__all_sync(kAllLanes, queue_.is_done_before(tasks_))) {
      }
      if (lane() == 0) add_release_gpu(counters.appended, count);
      __syncwarp();
    }
    while (!__all_sync(kAllLanes, load_acquire_gpu(counters.appended) == plan_.appends)) deadline.check();
  }

  ATTND_DEVICE void leave_appends() const {
    Counters& counters = *launch_.counters;
    if (lane() != 0 || increment_acq_rel_gpu(counters.past_appends) < gridDim.x) return;
    counters.append_turns = counters.appended = counters.past_appends = 0;
  }

  ATTND_DEVICE void post_merges(uint32_t first) {
    for (uint32_t merge = first; merge < plan_.merges; merge += gridDim.x) post(item_word(plan_.first_merge + merge));
  }

  // Takes this lane's word of an item, and returns the item's `next`.
  ATTND_DEVICE uint32_t post(uint32_t word) {
    Task& task = queue_.claim(tasks_++);
    abi::Item& item = task.item;
    put_word(item, word);
    put_word(task.step, reinterpret_cast<const uint32_t*>(&launch_.step)[lane() % kStepWords]);
    __syncwarp();
    if (lane() == 0) complete(task);
    __syncwarp();

    const uint32_t next = item.next;
    const Owner owner = owners_.choose<V>(item);
    if (lane() == 0) {
      task.owner = owner;
      // The other consumer has the queries to load, or is still busy with the task before or the dry runs.
      task.appender = V::kSplitsColumns ? 1 : owner;
      task.tiles_before = tiles_;
    }
    if (item.op == abi::Op::kAttend) tiles_ = (tiles_ + tiles_of<V>(item)) % kTileCycle;
    if (!item.appends) task.appended.arrive_as_warp(kWarps);
    task.posted.arrive_as_warp();
    return next;
  }

  // Adds what the plan could not know.
  ATTND_DEVICE void complete(Task& task) const {
    const abi::Views& views = launch_.views;
    abi::Item& item = task.item;
    task.plan = 0;
    task.is_dry_run = false;
    task.table = plan_.table + item.table * plan_.table_stride;
    task.starts_command = task.ends_command = task.ends_launch = false;
    if (launch_.step.k == nullptr) item.appends = false;
    if (V::kWidens) {
      task.step.k_scale = views.scales[abi::kKey].of(item.head);
      task.step.v_scale = views.scales[abi::kValue].of(item.head);
    }
    const bool touches_pages = item.op == abi::Op::kAttend || item.op == abi::Op::kAppend;
    if (plan_.highest_page < views.pages || !touches_pages) return;
    if (task.word(launch_, plan_.highest_pages + item.table) >= views.pages) abi::poison(item);
  }

  ATTND_DEVICE uint32_t item_word(uint32_t index) const {
    return __ldcg(reinterpret_cast<const uint32_t*>(launch_.arena + abi::item_offset(index)) + lane() % kItemWords);
  }

  static constexpr uint32_t kItemWords = sizeof(abi::Item) / sizeof(uint32_t);
  static constexpr uint32_t kStepWords = sizeof(abi::StepArgs) / sizeof(uint32_t);

  const ViewLaunch& launch_;
  const abi::PlanHeader& plan_;
  TaskQueue& queue_;
  OwnerChooser owners_;
  uint32_t tasks_ = kDryRuns;
  uint32_t tiles_ = 0;
};

}  // namespace attnd::cuda
