#include "attnd/runtime/engine_state.h"

#include <algorithm>

#include "attnd/common/sleep.h"
#include "attnd/runtime/queue/copy_pacer.h"
#include "attnd/runtime/startup.h"

namespace attnd {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchInterval = 10ms;
constexpr auto kMostBorrowerWait = 1s;  // a save goes only as fast as its file is written
// Of the copies that are made together. Their pages are free, or ready, when all of them are.
constexpr uint64_t kMostMoveBytes = 256 << 20;

BatcherConfig batcher_config(const EngineConfig& config, const Backend& backend) {
  const bool on_gpu = config.backend == BackendChoice::kCuda;
  const LayerGroups groups(config.cache);
  std::vector<PlannerConfig> planners;
  for (uint8_t group = 0; group < groups.size(); ++group)
    planners.push_back(
        {backend.geometry(group), groups.layout(group, config.cache.bytes), config.batch_invariant, group});
  return {.planners = planners,
          .places = groups.places(),
          .stall_timeout = config.stall_timeout,
          .tile_allowance = on_gpu ? 1us : 5ms,
          .most_idle_staging = on_gpu ? 1U << 30 : 128U << 20,  // pinning is far slower than allocating
          .look_ahead = config.look_ahead,
          .keeps_times = config.keeps_times,
          .test_hooks = config.test_hooks};
}

// The step, with the positions that `position_of` gives its `at_end` rows. If it has any, `rows` holds the new ones.
Step placed(Step step, std::vector<Row>& rows, auto position_of) {
  if (std::ranges::none_of(step.rows, &Row::at_end)) return step;
  rows.assign(step.rows.begin(), step.rows.end());
  for (Row& row : rows) {
    if (row.at_end && row.tokens > 0) row.position = position_of(row);
  }
  step.rows = rows;
  return step;
}

std::vector<uint32_t> given_positions(std::span<const Row> rows) {
  std::vector<uint32_t> positions;
  for (const Row& row : rows) {
    if (row.at_end && row.tokens > 0) positions.push_back(row.position);
  }
  return positions;
}

}  // namespace

EngineState::EngineState(EngineConfig settings)
    : config(std::move(settings)),
      backend(start_backend(config)),
      buffers(*backend),
      batcher(*backend, buffers, batcher_config(config, *backend)),
      keeper(config.cache, config.limits),
      shapes(config.cache),
      copier(*backend, config.cache, keeper.groups()),
      watcher([this](const std::stop_token& stop) { watch(stop); }) {
  if (config.cache.host_bytes > 0) mover = std::jthread([this](const std::stop_token& stop) { move_pages(stop); });
}

Objection EngineState::place_and_check(const Name& name, Step& step, std::vector<Row>& rows) const {
  step = placed(step, rows, [&](const Row& row) {
    return position_at_end(row, length_of(name.sequences, row.sequence, step.layer), step.k.has_value());
  });
  return first_of(validate_placed(rows, config.cache, config.limits),
                  keeper.check(name.sequences, step, name.reservation));
}

Objection EngineState::place_and_check(const Name& name, CacheRead& read) const {
  const uint32_t length = length_of(name.sequences, read.sequence, read.layer);
  if (read.to_end) read.tokens = length - std::min(length, read.position);
  return first_of(validate_placed(read, config.cache, config.limits), keeper.check(name.sequences, read));
}

void EngineState::enqueue(Job& job, Handle handle, Name& name, Work work, std::span<const Row> rows,
                          bool writes_alone) {
  work.layer_group = keeper.groups().group_of(job.layer);
  job.handle = handle;
  job.needs_fence = keeper.store().needs_fence();
  job.shape = shapes.shape_of(work, rows, name.sequences, writes_alone);
  if (writes_alone) job.handovers = keeper.handovers();
  last_job = name.last_job = batcher.add(job);
}

Pending EngineState::run_step(std::unique_ptr<Job> job, CallId id, Name& name, const Step& step) {
  keeper.cancel(name.reservation);
  job->copies = keeper.apply(name.sequences, step);
  job->outputs.free_pages = keeper.free_pages();
  const Work work{step.k.has_value(), job->args.group, job->args.window, step.late_positions.has_value()};
  enqueue(*job, id.handle, name, work, step.rows, keeper.writes_alone(name.sequences, step));
  name.lineage.changes += step.k.has_value();
  if (id.number != 0) {
    name.calls.record({id.number, {}, keeper.free_pages(), keeper.version(), given_positions(step.rows)});
  }
  return {batcher, std::move(job)};
}

Result<Pending> EngineState::repeat_step(std::unique_ptr<Job> job, CallId id, Name& name, Step step,
                                         const Outcome& first) {
  std::vector<Row> rows(step.rows.begin(), step.rows.end());
  size_t given = 0;
  for (Row& row : rows) {
    if (row.at_end && row.tokens > 0 && given++ < first.positions.size()) row.position = first.positions[given - 1];
    row = {row.sequence, row.position, row.tokens, false, std::nullopt, row.rope_position, false, row.parents};
  }
  step.rows = rows;
  step.k = step.v = std::nullopt;
  if (given != first.positions.size() || step.late_positions ||
      !keeper.is_intact(name.sequences, step, first.version) || keeper.check(name.sequences, step)) {
    return malformed("call {} was accepted, but its tokens have changed since, or this is not that step", id.number);
  }
  make_read_only(*job);
  job->outputs.free_pages = first.count;
  if (job->read_back) enqueue(*job->read_back, id.handle, name, {}, rows);
  const Work work{.group = job->args.group, .window = job->args.window};
  enqueue(*job, id.handle, name, work, step.q ? step.rows : step.rows.first(0));
  return Pending(batcher, std::move(job));
}

void EngineState::close(Handle handle, Ending ending) {
  Name& name = *names.find(handle);
  keeper.cancel(name.reservation);
  keeper.release_all(name.sequences);
  names.erase(handle, ending);
}

void EngineState::close_expired() {
  std::vector<std::pair<std::string, size_t>> closed;
  std::unique_lock lock(mutex);
  for (const Handle handle : names.expired(batcher.finished_jobs())) {
    closed.emplace_back(names.at(handle).text, names.at(handle).sequences.size());
    close(handle, Ending::kExpired);
  }
  lock.unlock();
  if (!config.on_expiry) return;
  for (const auto& [name, sequences] : closed) config.on_expiry(name, sequences);
}

void EngineState::wake_mover() {
  if (announced_moves == keeper.store().queued_moves()) return;
  announced_moves = keeper.store().queued_moves();
  job_before_moves = last_job;
  moves_are_queued.notify_one();
}

void EngineState::await_move(Lock& lock, uint64_t move) {
  wake_mover();
  while (keeper.store().finished_moves() < move) {
    throw_if_failed();
    moves_have_finished.wait_for(lock, kWatchInterval);
  }
}

void EngineState::let_others_in(Lock& lock) {
  lock.unlock();
  std::this_thread::sleep_for(20us);
  lock.lock();
}

bool EngineState::ask_borrowers(Lock& lock, std::optional<Name::Clock::time_point>& since) {
  Borrower::Answer best = Borrower::Answer::kNo;
  for (Borrower* borrower : borrowers) best = std::max(best, borrower->ask_for_pages());
  if (best != Borrower::Answer::kSoon) return best == Borrower::Answer::kGivenBack;
  if (!since) since = Name::Clock::now();
  if (Name::Clock::now() > *since + kMostBorrowerWait) return false;
  borrower_has_progressed.wait_for(lock, kWatchInterval);
  return true;
}

bool EngineState::await_job(uint64_t number, const std::stop_token& stop) {
  while (!batcher.wait(number, std::chrono::steady_clock::now() + kWatchInterval)) {
    if (stop.stop_requested() || batcher.failure()) return false;
  }
  return true;
}

// Copies in one direction go together: none reads what another writes, as a page's moves alternate.
void EngineState::move_pages(const std::stop_token& stop) try {
  PageStore& store = keeper.store();
  CopyPacer pacer;
  Lock lock(mutex);
  while (moves_are_queued.wait(lock, stop, [&] { return store.finished_moves() < announced_moves; }) &&
         !stop.stop_requested()) {
    std::vector<PageMove> moves;
    uint64_t bytes = 0;
    const uint64_t announced = announced_moves - store.finished_moves();  // later ones may need later jobs to be over
    for (const PageMove& move : store.moves()) {
      if (moves.size() == announced || bytes >= kMostMoveBytes || move.to != store.moves().front().to) break;
      bytes += keeper.groups()[moves.emplace_back(move).group].page_bytes;
    }
    const uint64_t job = job_before_moves;
    lock.unlock();
    if (!await_job(job, stop)) return;
    std::vector<ByteCopy> copies = copier.bytes_of(moves);
    for (std::span left(copies); !left.empty();)
      backend->copy_all(pacer.take(left, batcher.finished_jobs(), std::chrono::steady_clock::now()));
    lock.lock();
    store.finish_moves(moves.size());
    moves_have_finished.notify_all();
  }
} catch (const std::exception& error) {
  batcher.report_failure(error.what());
}

void EngineState::watch(const std::stop_token& stop) {
  while (!stop.stop_requested() && !batcher.failure()) {
    batcher.watch(kWatchInterval);
    close_expired();
    sleep_unless_stopped(stop, kWatchInterval);
  }
  if (batcher.failure() && config.on_failure) config.on_failure(*batcher.failure());
}

}  // namespace attnd
