// Takes jobs in order, merges those that wait for room in the ring, and tells each when it is done.
//
// It has no thread. Whoever adds a job sends it, and one of the threads that wait polls the ring for them all, so a
// lone step meets no timer and no other thread.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "attnd/common/fork_guard.h"
#include "attnd/runtime/plan/planner.h"
#include "attnd/runtime/queue/ring_writer.h"

namespace attnd {

struct BatcherConfig {
  std::vector<PlannerConfig> planners;  // by layer group
  std::vector<LayerPlace> places;       // by layer
  std::chrono::nanoseconds stall_timeout;
  std::chrono::nanoseconds tile_allowance;  // more time, for each tile in flight
  size_t most_idle_staging;                 // bytes that are kept for reuse while there is traffic
  bool look_ahead;
  bool keeps_times;
  TestHooks test_hooks;
};

class Batcher {
 public:
  Batcher(Backend& backend, BufferPool& buffers, const BatcherConfig& config);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  // The job must last until `wait` is over. Returns its number.
  uint64_t add(Job& job);
  // Waits for the job to be `launched`, or `done`. False if the backend failed or the deadline passed first.
  using Deadline = std::optional<std::chrono::steady_clock::time_point>;
  bool wait(Job& job, bool Job::*stage = &Job::done, Deadline deadline = std::nullopt);

  // The same for the job with that number, whoever else waits for it.
  bool wait(uint64_t number, Deadline deadline);

  // To be called every `interval`: moves jobs that nobody waits for, frees idle memory, and notices a dead or silent
  // backend.
  void watch(std::chrono::nanoseconds interval);

  // For a failure that something else has met.
  void report_failure(const std::string& cause);
  // Why the backend failed. Once set, it stays.
  const std::string* failure() const { return failed_ ? &failure_ : nullptr; }
  uint64_t finished_jobs() const { return finished_jobs_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }
  Statistics statistics() const;
  void set_look_ahead(bool looks_ahead) { looks_ahead_ = looks_ahead; }
  void hold(bool held);

 private:
  // Jobs that go out together, and the plans of their commands.
  struct Batch {
    std::vector<Job*> jobs;
    std::vector<Plan> own_plans;  // those that are not their shape's
    std::deque<Plan*> unsent;
  };

  void pump();
  void retire();
  void free_memory(std::unique_lock<std::mutex>& lock, std::chrono::nanoseconds interval);
  void wake_backend();
  void send_batch();
  void finish_jobs();
  void take_jobs();
  void plan_batch();
  void stop_taking_commands();
  void fail(const std::string& cause);

  const ForkGuard fork_guard_;
  Backend& backend_;
  BufferPool& buffers_;
  const BatcherConfig config_;
  std::atomic<bool> looks_ahead_ = config_.look_ahead;

  mutable std::mutex mutex_;
  RingWriter writer_;
  std::deque<Job*> queued_;
  Batch batch_;
  std::deque<Job*> sent_;
  std::optional<CudaStream> stream_;  // of the commands in flight

  bool someone_polls_ = false;
  std::vector<Job*> sleepers_;
  std::vector<Job*> stand_ins_;                       // each is done when the job with its number is
  std::chrono::steady_clock::time_point last_begun_;  // of the last batch that is done
  std::chrono::steady_clock::time_point last_done_;

  std::chrono::nanoseconds silence_{};
  std::chrono::nanoseconds since_leave_{};
  bool held_ = false;
  bool stays_parked_ = false;  // while memory is freed
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<uint64_t> finished_jobs_ = 0;
  uint64_t added_jobs_ = 0;
  Statistics statistics_;
};

}  // namespace attnd
