#include "attnd/runtime/engine.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "attnd/runtime/batcher.h"
#include "attnd/runtime/names.h"
#include "attnd/runtime/startup.h"
#include "attnd/runtime/validate.h"

namespace attnd {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchInterval = 10ms;

BatcherConfig batcher_config(const EngineConfig& config, const Backend& backend) {
  const bool on_gpu = config.backend == BackendChoice::kCuda;
  return {.planner = {backend.geometry(), layout_of(config.cache), config.batch_invariant},
          .stall_timeout = config.stall_timeout,
          .tile_allowance = on_gpu ? 1us : 5ms,
          .most_idle_staging = on_gpu ? 1U << 30 : 128U << 20,  // pinning is far slower than allocating
          .look_ahead = config.look_ahead,
          .keeps_times = config.keeps_times,
          .test_hooks = config.test_hooks};
}

auto deadline_in(std::chrono::nanoseconds limit) {
  return std::chrono::steady_clock::now() + std::min<std::chrono::nanoseconds>(limit, 24h);
}

}  // namespace

struct Engine::State {
  explicit State(EngineConfig settings)
      : config(std::move(settings)),
        backend(start_backend(config)),
        buffers(*backend),
        batcher(*backend, buffers, batcher_config(config, *backend)),
        keeper(config.cache, config.limits),
        shapes(config.cache),
        watcher([this](const std::stop_token& stop) { watch(stop); }) {}

  void throw_if_failed() const {
    if (const std::string* cause = batcher.failure()) throw EngineError(*cause);
  }

  Objection check_not_draining() const {
    if (!draining) return {};
    return refuse(Reason::kDraining, "the daemon is shutting down, and takes no new work");
  }

  // The frame of every call with a handle. Under the lock, it gives the first refusal that applies, or else acts.
  // `objection` is what is wrong with the call by itself; `check` finds what is wrong given the name.
  template <typename Check, typename Act>
  auto call(Handle handle, Objection objection, Check check, Act act) -> Result<std::invoke_result_t<Act, Name&>> {
    throw_if_failed();
    const std::scoped_lock lock(mutex);
    Name* name = names.find(handle);
    if (!name) {
      return *first_of(objection, refuse(Reason::kStaleHandle,
                                         "handle is not current: its name was reopened or closed, its lease ran out, "
                                         "or the daemon restarted"));
    }
    if (!objection || objection->reason != Reason::kMalformed) objection = first_of(objection, check(*name));
    if (!objection) objection = check_not_draining();
    if (objection) return *std::move(objection);
    return act(*name);
  }

  template <typename Act>
  auto call(Handle handle, Act act) {
    return call(
        handle, {}, [](const Name&) { return Objection{}; }, act);
  }

  Objection check_against(const Name& name, const Step& step) const {
    return keeper.check(name.sequences, step, name.reservation);
  }
  Objection check_against(const Name& name, const auto& work) const { return keeper.check(name.sequences, work); }

  Result<> check(Handle handle, const auto& work) {
    const auto check = [&](const Name& name) { return check_against(name, work); };
    return call(handle, validate(work, config.cache, config.limits), check, [](Name&) { return std::monostate{}; });
  }

  Pending start(std::unique_ptr<Job> job, Handle handle, Name& name, Work work, std::span<const Row> rows) {
    job->handle = handle;
    job->shape = shapes.shape_of(work, rows, name.sequences);
    job->outputs.free_pages = keeper.free_pages();
    name.last_job = batcher.add(*job);
    return {batcher, std::move(job)};
  }

  // A resident kernel is in nobody's stream, so the host waits in its place: here, and again for the results.
  void follow(CudaStream stream, Job& job) try {
    if (backend->joins_streams()) {
      job.stream = stream;
    } else {
      backend->synchronise(stream);
    }
  } catch (const std::runtime_error& error) {
    throw EngineError(error.what());
  }

  void close(Handle handle) {
    Name& name = *names.find(handle);
    keeper.cancel(name.reservation);
    keeper.release_all(name.sequences);
    names.erase(handle);
  }

  // The engine's own thread, which no step waits for.
  void watch(const std::stop_token& stop) {
    std::condition_variable_any never;
    while (!stop.stop_requested() && !batcher.failure()) {
      batcher.watch(kWatchInterval);
      buffers.release_owners();
      std::unique_lock lock(mutex);
      for (const Handle handle : names.expired(batcher.finished_jobs())) close(handle);
      never.wait_for(lock, stop, kWatchInterval, [] { return false; });
    }
    if (batcher.failure() && config.on_failure) config.on_failure(*batcher.failure());
  }

  EngineConfig config;
  std::unique_ptr<Backend> backend;
  BufferPool buffers;
  Batcher batcher;

  std::mutex mutex;  // orders the calls; taken before the batcher's
  Names names;
  SequenceKeeper keeper;
  ShapeCache shapes;
  bool draining = false;

  std::jthread watcher;
};

Engine::Engine(EngineConfig config) : state_(std::make_unique<State>(std::move(config))) {}

Engine::~Engine() = default;

Description Engine::describe() const {
  const EngineConfig& config = state_->config;
  const std::scoped_lock lock(state_->mutex);
  return {.version = version(),
          .backend = config.backend == BackendChoice::kCuda ? "cuda" : "cpu",
          .device = state_->backend->device(),
          .cache = config.cache,
          .free_pages = state_->keeper.free_pages(),
          .limits = config.limits,
          .batch_invariant = config.batch_invariant,
          .blocks = state_->backend->geometry().blocks};
}

Statistics Engine::statistics() const {
  const std::scoped_lock lock(state_->mutex);
  Statistics statistics = state_->batcher.statistics();
  statistics.names = state_->names.size();
  statistics.sequences = state_->keeper.sequences();
  statistics.table_entries = state_->keeper.table_entries();
  return statistics;
}

uint64_t Engine::finished() const { return state_->batcher.finished_jobs(); }

void Engine::wait_for(uint64_t number, std::chrono::nanoseconds limit) {
  if (!state_->batcher.wait(number, deadline_in(limit))) state_->throw_if_failed();
}

Result<Opened> Engine::open(std::string_view name, std::chrono::milliseconds lease) {
  State& s = *state_;
  s.throw_if_failed();
  if (auto objection = validate_name(name, lease)) return *objection;
  const std::scoped_lock lock(s.mutex);
  if (s.names.size() >= s.config.limits.names && !s.names.handle_of(name)) {
    return refuse(Reason::kNoSlots, "name is new, but {} are open, which is the limit", s.names.size());
  }
  if (auto objection = s.check_not_draining()) return *objection;
  return s.names.open(name, lease);
}

Result<> Engine::close(Handle handle) {
  return state_->call(handle, [&](Name&) {
    state_->close(handle);
    return std::monostate{};
  });
}

Result<> Engine::rename(Handle handle, std::string_view name, std::chrono::milliseconds lease, uint64_t tag) {
  State& s = *state_;
  const auto namesake = [&] { return s.names.handle_of(name).value_or(handle); };
  const auto check = [&](const Name&) -> Objection {
    if (namesake() == handle || !s.names.has_sequences(namesake())) return {};
    return refuse(Reason::kSequenceExists, "name is in use, and has sequences");
  };
  return s.call(handle, validate_name(name, lease), check, [&](Name& renamed) {
    renamed.tag = tag;
    if (namesake() != handle) s.close(namesake());
    s.names.rename(handle, name, lease);
    return std::monostate{};
  });
}

std::vector<NameInfo> Engine::list_names() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->names.list();
}

Result<Pending> Engine::submit(Handle handle, const Step& step) {
  State& s = *state_;
  const Objection objection = validate(step, s.config.cache, s.config.limits);
  auto job = objection ? nullptr : make_job(step, s.config.cache, s.buffers);
  const auto check = [&](const Name& name) { return s.check_against(name, step); };
  Job* const ordered = step.stream ? job.get() : nullptr;
  if (ordered) s.follow(*step.stream, *job);
  Result<Pending> result = s.call(handle, objection, check, [&](Name& name) {
    s.keeper.cancel(name.reservation);
    job->copies = s.keeper.apply(name.sequences, step);
    const Work work{step.k.has_value(), job->args.group, job->args.window, step.late_positions.has_value()};
    return s.start(std::move(job), handle, name, work, step.rows);
  });
  if (ordered && result.ok() && !s.batcher.wait(*ordered, ordered->stream ? &Job::sent : &Job::done)) {
    s.throw_if_failed();
  }
  return result;
}

Result<Pending> Engine::read_cache(Handle handle, const CacheRead& read) {
  State& s = *state_;
  const Objection objection = validate(read, s.config.cache, s.config.limits);
  const auto check = [&](const Name& name) { return s.check_against(name, read); };
  return s.call(handle, objection, check, [&](Name& name) {
    const Row row{.sequence = read.sequence, .position = read.position, .tokens = read.tokens};
    return s.start(make_job(read, s.config.cache, s.buffers), handle, name, {}, {&row, 1});
  });
}

Result<> Engine::check(Handle handle, const Step& step) { return state_->check(handle, step); }

Result<> Engine::check(Handle handle, const CacheRead& read) { return state_->check(handle, read); }

Result<> Engine::reserve(Handle handle, const std::optional<Step>& step) {
  State& s = *state_;
  const Objection objection = step ? validate_outline(*step, s.config.cache, s.config.limits) : Objection{};
  const auto check = [&](const Name& name) { return step ? s.check_against(name, *step) : Objection{}; };
  return s.call(handle, objection, check, [&](Name& name) {
    step ? s.keeper.reserve(name.sequences, *step, name.reservation) : s.keeper.cancel(name.reservation);
    return std::monostate{};
  });
}

Result<uint32_t> Engine::truncate(Handle handle, const Truncation& truncation) {
  State& s = *state_;
  const auto check = [&](const Name& name) { return s.check_against(name, truncation); };
  return s.call(handle, validate(truncation, s.config.cache, s.config.limits), check, [&](Name& name) {
    s.keeper.apply(name.sequences, truncation, name.reservation);
    return s.keeper.free_pages();
  });
}

Result<> Engine::fork(Handle handle, SequenceId source, std::span<const SequenceId> targets,
                      std::optional<uint32_t> length) {
  State& s = *state_;
  const auto check = [&](const Name& name) { return s.keeper.check_fork(name.sequences, source, targets, length); };
  return s.call(handle, validate_fork(targets, length, s.config.limits), check, [&](Name& name) {
    s.keeper.fork(name.sequences, source, targets, length);
    return std::monostate{};
  });
}

Result<uint32_t> Engine::release(Handle handle, std::span<const SequenceId> sequences) {
  return state_->call(handle, [&](Name& name) {
    for (const SequenceId id : sequences) state_->keeper.release(name.sequences, id);
    return state_->keeper.free_pages();
  });
}

Result<std::vector<SequenceInfo>> Engine::list_sequences(Handle handle) {
  return state_->call(handle, [](Name& name) {
    std::vector<SequenceInfo> list;
    for (const auto& [id, sequence] : name.sequences) {
      list.push_back({id, sequence.lengths, static_cast<uint32_t>(sequence.table.size())});
    }
    std::ranges::sort(list, {}, &SequenceInfo::id);
    return list;
  });
}

void Engine::drain() {
  const std::scoped_lock lock(state_->mutex);
  state_->draining = true;
}

Buffer Engine::allocate(Memory memory, size_t bytes) {
  state_->throw_if_failed();
  return state_->buffers.allocate(memory, bytes);
}

Buffer Engine::pin(std::span<std::byte> pages, std::shared_ptr<void> owner) {
  state_->throw_if_failed();
  return state_->buffers.pin(pages, std::move(owner));
}

void Engine::set_look_ahead(bool looks_ahead) { state_->batcher.set_look_ahead(looks_ahead); }

void Engine::hold_for_test(bool held) { state_->batcher.hold(held); }

std::optional<abi::Timeline> Engine::timeline_for_test() { return state_->backend->timeline(); }

Pending::Pending(Batcher& batcher, std::unique_ptr<Job> job) : batcher_(&batcher), job_(std::move(job)) {}

Pending::Pending(Pending&& other) noexcept = default;

Pending& Pending::operator=(Pending&& other) noexcept {
  const Pending replaced(std::move(*this));
  batcher_ = other.batcher_;
  job_ = std::move(other.job_);
  return *this;
}

Pending::~Pending() {
  if (job_) batcher_->wait(*job_);
}

bool Pending::wait_for(std::chrono::nanoseconds limit) {
  return batcher_->wait(*job_, &Job::done, deadline_in(limit)) || batcher_->failure() != nullptr;
}

uint32_t Pending::free_pages() const { return job_->outputs.free_pages; }

uint64_t Pending::number() const { return job_->number; }

const Times& Pending::times() const { return job_->times; }

const Outputs& Pending::wait() & {
  if (!batcher_->wait(*job_)) throw EngineError(*batcher_->failure());
  return job_->outputs;
}

}  // namespace attnd
