// A task is an item together with its step. The dispatcher posts them to a queue in shared memory, and every other
// role of the block reads them all, in order, each at its own pace.
#pragma once

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/cuda/attention/context.h"
#include "attnd/kernels/cuda/ptx/barrier.cuh"

namespace attnd::cuda {

// Which consumers run a task: number 0, number 1, or both.
using Owner = uint32_t;
constexpr Owner kBoth = 2;

// Every tile ring's number of slots divides this.
constexpr uint32_t kTileCycle = 12;

// A caller's table was checked when it was planned, but may have changed since.
template <typename V>
ATTND_DEVICE uint32_t within_cache(const Context& context, uint32_t page) {
  if constexpr (V::kOnViews) return min(page, with_views<V>(context).views.pages - 1);
  return page;
}

struct Task {
  abi::Item item;
  abi::StepArgs step;
  union {
    uint64_t command;
    const uint32_t* table;  // on views: the row's
  };
  uint32_t plan;
  Owner owner;
  uint8_t appender;      // the consumer that writes an attend item's new tokens
  uint8_t tiles_before;  // that the block's earlier tasks load, modulo kTileCycle
  uint8_t parity;        // of the barriers' phases
  union {
    uint8_t guessed_tiles;  // how many of its first tiles the prefetcher may have fetched
    bool is_dry_run;        // on views: it is run only to fetch its code, and loads neither queries nor tiles
  };
  uint8_t prefetch_parity;
  bool starts_command;
  bool ends_command;
  bool ends_launch;

  Barrier posted;
  Barrier appended;  // the item's new tokens are in the pool
  Barrier done;      // every reader has finished with it
  Barrier vacant;    // and so has the retirer

  ATTND_DEVICE uint32_t word(const Context& context, int32_t index) const {
    return __ldcg(reinterpret_cast<const uint32_t*>(context.arena + plan) + index);
  }

  ATTND_DEVICE auto words(const Context& context) const {
    return [&](uint32_t index) { return word(context, index); };
  }

  template <typename V>
  ATTND_DEVICE bool loads_tiles() const {
    return item.op == abi::Op::kAttend && !(V::kOnViews && is_dry_run);
  }

  template <typename V>
  ATTND_DEVICE uint32_t table_entry(const Context& context, uint32_t entry) const {
    return V::kOnViews ? __ldcg(table + entry) : word(context, item.table + entry);
  }

  template <typename V>
  ATTND_DEVICE uint32_t page(const Context& context, uint32_t entry) const {
    return within_cache<V>(context, table_entry<V>(context, entry));
  }

  // The rotary frequencies, then the sinks.
  ATTND_DEVICE float constant(const Context& context, uint32_t index) const {
    return __ldcg(reinterpret_cast<const float*>(context.arena + step.constants) + index);
  }

  template <typename V>
  ATTND_DEVICE uint32_t slot() const {
    return V::kOnViews ? 0 : command % abi::kCommandSlots;
  }

  // From one of the plan's partial results to its index in scratch.
  template <typename V>
  ATTND_DEVICE uint32_t in_scratch(const Context& context, uint32_t partial) const {
    return slot<V>() * context.geometry.partials() + partial;
  }
};

// Where one head's keys or values start in a page.
template <typename V>
ATTND_DEVICE std::byte* side_of(const Context& context, const Task& task, uint32_t page, uint32_t head,
                                abi::Side side) {
  if constexpr (V::kOnViews) return with_views<V>(context).views.cache[side].at(page, 0, head);
  return context.pool + pool_of<V>(context).side_offset(task.step.layer, page, head, side);
}

// The consumers alternate, so that one loads its queries and writes its results while the other streams. A merge
// waits for other blocks, so after a narrow item it leaves the consumer whose turn is next free for the next command.
class OwnerChooser {
 public:
  template <typename V>
  ATTND_DEVICE Owner choose(const abi::Item& item) {
    if (V::kOnViews && item.op == abi::Op::kMerge && item.queries > (V::kSplitsColumns ? 1 : kWarps))
      return kBoth;  // no command follows
    if (item.op == abi::Op::kAttend) after_wide_ = V::kSplitsColumns || item.queries > abi::kNarrowQueries;
    if (item.op == abi::Op::kAttend && after_wide_) return kBoth;
    const bool stays = item.op == abi::Op::kNothing || (item.op == abi::Op::kMerge && !after_wide_);
    if (!stays) last_owner_ ^= 1;
    return last_owner_;
  }

 private:
  Owner last_owner_ = 1;
  bool after_wide_ = false;
};

class TaskQueue {
 public:
  ATTND_DEVICE void init(uint32_t reader_warps) {
    for (Task& task : tasks_) {
      task.posted.init(1);
      task.appended.init(kWarps);
      task.done.init(reader_warps);
      task.vacant.init(1);
    }
  }

  // For the dispatcher: waits for the place of the launch's task number `count`.
  ATTND_DEVICE Task& claim(uint32_t count) {
    Task& task = tasks_[count % kDepth];
    task.vacant.wait(parity_of(count) ^ 1);
    if (lane() == 0) task.parity = parity_of(count);
    return task;
  }

  // For one of a launch's first tasks, before any role has started.
  ATTND_DEVICE Task& first(uint32_t count) { return tasks_[count]; }

  // For the dispatcher: whether every task before number `count` is done.
  ATTND_DEVICE bool is_done_before(uint32_t count) {
    return count == 0 || tasks_[(count - 1) % kDepth].done.has_ended(parity_of(count - 1));
  }

  // For the dispatcher, after its last task.
  ATTND_DEVICE void end_launch(uint32_t count) {
    Task& task = claim(count);
    if (lane() == 0) task.ends_launch = true;
    task.posted.arrive_as_warp();
  }

  // For the retirer: visits each task as it is posted, until the launch ends.
  template <typename Visit>
  ATTND_DEVICE void watch(Visit visit) {
    for (uint32_t count = 0;; ++count) {
      Task& task = tasks_[count % kDepth];
      task.posted.wait(parity_of(count));
      if (uniform(task.ends_launch)) return;
      visit(task);
    }
  }

  // For the readers: the same, and says when this warp is done with each.
  template <typename Run>
  ATTND_DEVICE void read(Run run) {
    watch([&](Task & task) __attribute__((always_inline)) {
      run(task);
      task.done.arrive_as_warp();
    });
  }

 private:
  static constexpr uint32_t kDepth = 8;

  static ATTND_DEVICE uint32_t parity_of(uint32_t count) { return count / kDepth % 2; }

  Task tasks_[kDepth];
};

// The tiles that an attend item's positions touch.
template <typename V>
ATTND_DEVICE uint32_t tiles_of(const abi::Item& item) {
  return (item.end - 1) / V::kTileTokens - item.begin / V::kTileTokens + 1;
}

// Whether the item keeps its fold in a slot of each tile ring. A wide one's tiles already take most of L2's bandwidth.
template <typename V>
ATTND_DEVICE bool borrows_slots(const abi::Item& item) {
  return V::kLendsSlots && item.cuts == abi::Cuts::kFolded && item.queries > abi::kNarrowQueries &&
         abi::has_several_pieces(item);
}

}  // namespace attnd::cuda
