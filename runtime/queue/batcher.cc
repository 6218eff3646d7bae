#include "attnd/runtime/queue/batcher.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <thread>

#include "attnd/kernels/abi/ring_access.h"

namespace attnd {
namespace {

constexpr size_t kMostMergedSteps = 64;
constexpr size_t kIdleStagingBytes = 128 << 20;
// Unpinning needs the backend off the device. Past this much, it is asked to leave, but not so often as to matter.
constexpr size_t kBytesWorthLeaving = 128 << 20;
constexpr std::chrono::seconds kLeaveInterval(1);

// Decode steps gain from company. Others fill the backend by themselves, or need commands of their own first.
bool is_mergeable(const Job& job) {
  const StepShape& shape = *job.shape;
  if (job.needs_fence || !job.copies.pages.empty() || !shape.nodes.empty() || job.stream || shape.work.is_late ||
      !job.handovers)
    return false;
  return shape.work.group > 0 && (shape.appends_inline || !shape.work.appends);
}

// Tiles that are fetched ahead last until the next command, so a step of several could not use them.
bool is_worth_guessing(std::span<Job* const> jobs) {
  return jobs.size() == 1 && jobs[0]->shape->work.group > 0 && jobs[0]->shape->plans.size() == 1;
}

// What must come before the job's own plans.
std::vector<Plan> plan_preparations(const Job& job, std::span<const PlannerConfig> planners) {
  std::vector<Plan> plans;
  if (job.needs_fence) plans.push_back(plan_fence(planners.front()));
  const auto add = [&](const auto& by_group) {
    for (size_t group = 0; group < by_group.size(); ++group)
      std::ranges::move(plan_copies(by_group[group], planners[group]), std::back_inserter(plans));
  };
  add(job.copies.pages);
  add(job.copies.slots);
  return plans;
}

void note_beginning(std::span<Job* const> jobs) {
  const auto now = std::chrono::steady_clock::now();
  for (Job* job : jobs) {
    job->times.begun = now;
    jobs.front()->times.merged_rows += job->shape->rows.size();
  }
}

}  // namespace

Batcher::Batcher(Backend& backend, BufferPool& buffers, const BatcherConfig& config)
    : backend_(backend),
      buffers_(buffers),
      config_(config),
      writer_(backend.ring(), backend.arena(), config_.places, config.test_hooks.first_command) {}

Batcher::~Batcher() {
  if (!failed_) abi::set_control(backend_.ring(), abi::Control::kLeave);
}

uint64_t Batcher::add(Job& job) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return added_jobs_;
  const Work& work = job.shape->work;
  if (work.appends || work.group > 0) {
    if (statistics_.steps++ == config_.test_hooks.hang_after) stop_taking_commands();
    statistics_.tokens += job.shape->tokens();
    const abi::PoolLayout& layout = config_.planners[work.layer_group].layout;
    if (work.appends && layout.packed)
      statistics_.packed_vectors += uint64_t{job.shape->tokens()} * 2 * layout.kv_heads * layout.spans();
  }
  job.number = ++added_jobs_;
  queued_.push_back(&job);
  pump();
  return job.number;
}

bool Batcher::wait(Job& job, bool Job::*stage, Deadline deadline) {
  std::unique_lock lock(mutex_);
  if (deadline && !(job.*stage)) pump();  // even if there is no time to wait
  while (!(job.*stage) && !failed_ && !(deadline && std::chrono::steady_clock::now() >= *deadline)) {
    if (someone_polls_) {
      sleepers_.push_back(&job);
      deadline ? static_cast<void>(job.woken.wait_until(lock, *deadline)) : job.woken.wait(lock);
      std::erase(sleepers_, &job);
      continue;
    }
    someone_polls_ = true;
    const uint64_t oldest = writer_.oldest();
    lock.unlock();
    backend_.await(oldest);
    lock.lock();
    someone_polls_ = false;
    pump();
  }
  if (!someone_polls_ && !sleepers_.empty()) sleepers_.front()->woken.notify_one();  // its turn to poll
  return job.*stage;
}

bool Batcher::wait(uint64_t number, Deadline deadline) {
  Job stand_in{.number = number};
  std::unique_lock lock(mutex_);
  if (number <= finished_jobs_) return true;
  stand_ins_.push_back(&stand_in);
  lock.unlock();
  const bool is_done = wait(stand_in, &Job::done, deadline);
  lock.lock();
  std::erase(stand_ins_, &stand_in);
  return is_done;
}

void Batcher::watch(std::chrono::nanoseconds interval) {
  std::unique_lock lock(mutex_);
  if (failed_) return;
  free_memory(lock, interval);
  pump();
  if (failed_) return;
  if (const auto fault = backend_.fault()) return fail("the backend died: " + *fault);
  if (writer_.is_idle() || held_ || backend_.is_delayed(writer_.oldest())) return;
  // Counted in intervals and not by the clock, so that a process that was suspended does not blame its backend.
  silence_ += interval;
  if (silence_ > config_.stall_timeout + config_.tile_allowance * writer_.tiles_in_flight()) {
    const auto milliseconds = std::chrono::duration_cast<std::chrono::milliseconds>(silence_).count();
    fail(fmt::format("the backend stopped answering: no command completed in {} ms", milliseconds));
  }
}

// Freeing waits for all that the GPU runs, the caller's own kernels included, so it is done without the lock.
void Batcher::free_memory(std::unique_lock<std::mutex>& lock, std::chrono::nanoseconds interval) {
  abi::Ring& ring = backend_.ring();
  since_leave_ += interval;
  if (!backend_.parked() && since_leave_ >= kLeaveInterval && abi::control(ring) == abi::Control::kRun &&
      (buffers_.bytes_to_unpin() > kBytesWorthLeaving || buffers_.idle_bytes() > config_.most_idle_staging)) {
    abi::set_control(ring, abi::Control::kLeave);
    since_leave_ = {};
  }
  const auto is_asked_to_leave = [&] { return abi::control(ring) == abi::Control::kLeave; };
  const auto deadline = std::chrono::steady_clock::now() + interval;
  while (!backend_.parked()) {
    if (!is_asked_to_leave() || std::chrono::steady_clock::now() > deadline) return;
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }

  const size_t kept = writer_.is_idle() && !is_asked_to_leave() ? kIdleStagingBytes : config_.most_idle_staging;
  stays_parked_ = backend_.is_resident();
  lock.unlock();
  buffers_.unpin_unused();
  buffers_.trim(kept);
  lock.lock();
  stays_parked_ = false;
  if (is_asked_to_leave()) abi::set_control(ring, abi::Control::kRun);
}

void Batcher::pump() {
  if (failed_) return;
  try {
    retire();
    while (writer_.has_room() && !(batch_.jobs.empty() && queued_.empty())) {
      if (batch_.jobs.empty()) {
        take_jobs();
        plan_batch();
        if (config_.keeps_times) note_beginning(batch_.jobs);
      }
      // Nothing orders one stream's launches after another's, so a new stream waits for the ring to empty.
      if (batch_.jobs.front()->stream != stream_ && !writer_.is_idle()) break;
      stream_ = batch_.jobs.front()->stream;
      send_batch();
      if (!batch_.jobs.empty()) break;
    }
    if (!held_) wake_backend();
    finish_jobs();
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

// As much of it as the ring and the arena have room for. It is left empty once all of it has gone.
void Batcher::send_batch() {
  const abi::PoolLayout& layout = config_.planners[batch_.jobs.front()->shape->work.layer_group].layout;
  const uint32_t entry_bytes = (layout.head_dim + (layout.latent ? 0 : layout.v_dim)) * size_of(layout.dtype);
  const bool looks_ahead = looks_ahead_ && is_worth_guessing(batch_.jobs);
  for (auto& unsent = batch_.unsent; !unsent.empty(); unsent.pop_front()) {
    if (!writer_.try_send(*unsent.front(), batch_.jobs, looks_ahead && unsent.size() == 1)) return;
    statistics_.kv_bytes_read += unsent.front()->attended * entry_bytes;
  }
  for (Job* job : batch_.jobs) {
    job->commands_end = writer_.next();
    sent_.push_back(job);
  }
  batch_.jobs.clear();
}

void Batcher::wake_backend() {
  if (writer_.is_idle() || stays_parked_ || abi::control(backend_.ring()) == abi::Control::kLeave) return;
  const uint64_t launched_end = backend_.wake(writer_.next(), stream_);
  if (!stream_) return;
  for (Job* job : sent_) {
    if (job->commands_end <= launched_end && !std::exchange(job->launched, true)) job->woken.notify_one();
  }
}

void Batcher::retire() {
  uint64_t number = writer_.oldest();
  writer_.retire();
  for (; number < writer_.oldest(); ++number) {
    silence_ = {};
    const std::optional<uint32_t> stray = abi::stray_token(backend_.ring(), number);
    if (!stray) continue;
    const auto owner = std::ranges::upper_bound(sent_, number, {}, &Job::commands_end);
    (owner != sent_.end() ? *owner : batch_.jobs.front())->outputs.stray_row = stray;
  }
}

void Batcher::finish_jobs() {
  for (; !sent_.empty() && sent_.front()->commands_end <= writer_.oldest(); sent_.pop_front()) {
    Job& job = *sent_.front();
    if (config_.keeps_times) {
      if (job.times.merged_rows > 0) last_begun_ = std::max(job.times.begun, last_done_);
      job.times.begun = std::max(job.times.begun, last_begun_);
      job.times.done = last_done_ = std::chrono::steady_clock::now();
    }
    job.launched = job.done = true;
    job.woken.notify_one();
    ++finished_jobs_;
  }
  for (Job* stand_in : stand_ins_) {
    stand_in->done = stand_in->number <= finished_jobs_;
    if (stand_in->done) stand_in->woken.notify_one();
  }
}

// The first job, and as many behind it as can run at the same time. One name's steps are left apart: they are most
// often a token's layers, which share a plan that merging would throw away.
void Batcher::take_jobs() {
  batch_.jobs = {queued_.front()};
  queued_.pop_front();
  if (!is_mergeable(*batch_.jobs.front())) return;
  const auto can_join = [&](const Job& job) {
    return is_mergeable(job) && job.handovers == batch_.jobs.front()->handovers &&
           job.shape->work.layer_group == batch_.jobs.front()->shape->work.layer_group &&
           std::ranges::find(batch_.jobs, job.handle, &Job::handle) == batch_.jobs.end();
  };
  while (!queued_.empty() && batch_.jobs.size() < kMostMergedSteps && can_join(*queued_.front())) {
    batch_.jobs.push_back(queued_.front());
    queued_.pop_front();
  }
}

void Batcher::plan_batch() {
  const auto enqueue = [&](std::vector<Plan>& plans) {
    for (Plan& plan : plans) batch_.unsent.push_back(&plan);
  };
  const auto plan_jobs = [&] {
    std::vector<const StepShape*> shapes;
    for (const Job* job : batch_.jobs) shapes.push_back(job->shape.get());
    ++statistics_.plans;
    return plan_steps(shapes, config_.planners[shapes.front()->work.layer_group]);
  };

  if (batch_.jobs.size() > 1) {
    statistics_.merged_steps += batch_.jobs.size();
    return enqueue(batch_.own_plans = plan_jobs());
  }
  const Job& job = *batch_.jobs.front();
  enqueue(batch_.own_plans = plan_preparations(job, config_.planners));
  if (job.shape->plans.empty()) job.shape->plans = plan_jobs();
  enqueue(job.shape->plans);
}

void Batcher::report_failure(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failed_) fail(cause);
}

void Batcher::fail(const std::string& cause) {
  failure_ = cause;
  failed_ = true;
  abi::set_control(backend_.ring(), abi::Control::kAbort);
  for (Job* job : sleepers_) job->woken.notify_one();
}

Statistics Batcher::statistics() const {
  const std::scoped_lock lock(mutex_);
  Statistics statistics = statistics_;
  statistics.commands = writer_.next() - config_.test_hooks.first_command;
  statistics.ring_depth = writer_.next() - writer_.oldest();
  statistics.launches = backend_.launches();
  statistics.parks = abi::parks(backend_.ring());
  const abi::LookAhead look_ahead = abi::look_ahead(backend_.ring());
  statistics.guessed_tiles = look_ahead.guessed_tiles;
  statistics.used_tiles = look_ahead.used_tiles;
  statistics.wide_vectors = std::atomic_ref(backend_.ring().wide_vectors).load();
  return statistics;
}

void Batcher::hold(bool held) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  held_ = held;
  if (held) return stop_taking_commands();
  abi::set_control(backend_.ring(), abi::Control::kRun);
  pump();
}

void Batcher::stop_taking_commands() {
  abi::set_control(backend_.ring(), abi::Control::kHold);
  std::this_thread::sleep_for(std::chrono::milliseconds(1));  // a poll under way may have read the word already
}

}  // namespace attnd
