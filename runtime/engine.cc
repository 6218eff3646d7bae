#include "attnd/runtime/engine.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <thread>

#include "attnd/common/sleep.h"
#include "attnd/runtime/cache/names.h"
#include "attnd/runtime/cache/shape_cache.h"
#include "attnd/runtime/queue/batcher.h"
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

void throw_if_inherited(const ForkGuard& guard) {
  if (guard.is_inherited()) throw EngineError("the engine belongs to the process that forked this one: make a new one");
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

std::vector<SequenceInfo> list_of(const SequenceTable& sequences, std::span<const SequenceId> only) {
  std::vector<SequenceInfo> list;
  const auto add = [&](SequenceId id, const Sequence& sequence) {
    list.push_back(
        {id, sequence.lengths, static_cast<uint32_t>(sequence.table.size()), sequence.scales, sequence.lineage});
  };
  for (const SequenceId id : std::set(only.begin(), only.end())) {
    if (const auto found = sequences.find(id); found != sequences.end()) add(id, found->second);
  }
  if (!only.empty()) return list;
  for (const auto& [id, sequence] : sequences) add(id, sequence);
  std::ranges::sort(list, {}, &SequenceInfo::id);
  return list;
}

Result<> without_value(const Result<uint32_t>& result) { return result.ok() ? Result<>() : result.refusal(); }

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
  // `objection` is what is wrong with the call by itself; `check` finds what is wrong given the name. A numbered call
  // that has come before gets its refusal again, or else goes to `repeat`.
  template <typename Check, typename Act, typename Repeat>
  auto call(CallId id, Objection objection, Check check, Act act, Repeat repeat)
      -> Result<std::invoke_result_t<Act, Name&>> {
    throw_if_failed();
    const std::scoped_lock lock(mutex);
    Name* name = names.find(id.handle);
    if (!name) return *first_of(objection, names.stale(id.handle));
    if (name->calls.has_passed(id.number)) {
      const Outcome* first = name->calls.find(id.number);
      if (!first) return malformed("call is {}, but that is neither new nor a number that is remembered", id.number);
      if (first->refusal || objection) return first->refusal ? *first->refusal : *objection;
      return repeat(*name, *first);
    }
    if (!objection || objection->reason != Reason::kMalformed) objection = first_of(objection, check(*name));
    if (!objection) objection = check_not_draining();
    if (!objection) return act(*name);
    name->calls.record({id.number, objection});
    return *std::move(objection);
  }

  // For a call that takes no number.
  template <typename Check, typename Act>
  auto call(Handle handle, Objection objection, Check check, Act act) {
    return call(handle, std::move(objection), check, act, [&](Name& name, const Outcome&) { return act(name); });
  }

  template <typename Act>
  auto call(Handle handle, Act act) {
    return call(handle, {}, no_check, act);
  }

  // For a change that is not a step. It returns the number of free pages.
  template <typename Check, typename Act>
  Result<uint32_t> change(CallId id, Objection objection, Check check, Act act) {
    const auto act_once = [&](Name& name) {
      act(name);
      name.calls.record({.call = id.number, .free_pages = keeper.free_pages()});
      return keeper.free_pages();
    };
    return call(id, std::move(objection), check, act_once,
                [](Name&, const Outcome& first) { return first.free_pages; });
  }

  static Objection no_check(const Name& /*name*/) { return {}; }

  // These two first fill in what the call leaves to the engine.
  Objection place_and_check(const Name& name, Step& step, std::vector<Row>& rows) const {
    step = placed(step, rows, [&](const Row& row) {
      return position_at_end(row, length_of(name.sequences, row.sequence, step.layer), step.k.has_value());
    });
    return first_of(validate_placed(rows, config.cache, config.limits),
                    keeper.check(name.sequences, step, name.reservation));
  }

  Objection place_and_check(const Name& name, CacheRead& read) const {
    const uint32_t length = length_of(name.sequences, read.sequence, read.layer);
    if (read.to_end) read.tokens = length - std::min(length, read.position);
    return first_of(validate_placed(read, config.cache, config.limits), keeper.check(name.sequences, read));
  }

  void enqueue(Job& job, Handle handle, Name& name, Work work, std::span<const Row> rows, bool writes_alone = true) {
    job.handle = handle;
    job.shape = shapes.shape_of(work, rows, name.sequences, writes_alone);
    if (writes_alone) job.handovers = keeper.handovers();
    name.last_job = batcher.add(job);
  }

  Pending run_step(std::unique_ptr<Job> job, CallId id, Name& name, const Step& step) {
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

  // The step has appended its tokens, so this only attends and reads them back.
  Result<Pending> repeat_step(std::unique_ptr<Job> job, CallId id, Name& name, Step step, const Outcome& first) {
    std::vector<Row> rows(step.rows.begin(), step.rows.end());
    size_t given = 0;
    for (Row& row : rows) {
      if (row.at_end && row.tokens > 0 && given++ < first.positions.size()) row.position = first.positions[given - 1];
      row = {row.sequence, row.position, row.tokens, false, std::nullopt, row.rope_position};
    }
    step.rows = rows;
    step.k = step.v = std::nullopt;
    if (given != first.positions.size() || step.late_positions ||
        !SequenceKeeper::is_intact(name.sequences, step, first.version) || keeper.check(name.sequences, step)) {
      return malformed("call {} was accepted, but its tokens have changed since, or this is not that step", id.number);
    }
    make_read_only(*job);
    job->outputs.free_pages = first.free_pages;
    if (job->read_back) enqueue(*job->read_back, id.handle, name, {}, rows);
    const Work work{.group = job->args.group, .window = job->args.window};
    enqueue(*job, id.handle, name, work, step.q ? step.rows : step.rows.first(0));
    return Pending(batcher, std::move(job));
  }

  void close(Handle handle, Ending ending) {
    Name& name = *names.find(handle);
    keeper.cancel(name.reservation);
    keeper.release_all(name.sequences);
    names.erase(handle, ending);
  }

  void close_expired() {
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

  // The engine's own thread, which no step waits for.
  void watch(const std::stop_token& stop) {
    while (!stop.stop_requested() && !batcher.failure()) {
      batcher.watch(kWatchInterval);
      close_expired();
      sleep_unless_stopped(stop, kWatchInterval);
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

Engine::~Engine() {
  if (state_->batcher.fork_guard().is_inherited()) std::ignore = state_.release();
}

Engine::State& Engine::state() const {
  throw_if_inherited(state_->batcher.fork_guard());
  return *state_;
}

Description Engine::describe() const {
  State& s = state();
  const std::scoped_lock lock(s.mutex);
  return {.version = version(),
          .backend = s.config.backend == BackendChoice::kCuda ? "cuda" : "cpu",
          .device = s.backend->device(),
          .cache = s.config.cache,
          .free_pages = s.keeper.free_pages(),
          .limits = s.config.limits,
          .batch_invariant = s.config.batch_invariant,
          .blocks = s.backend->geometry().blocks};
}

Statistics Engine::statistics() const {
  State& s = state();
  const std::scoped_lock lock(s.mutex);
  Statistics statistics = s.batcher.statistics();
  statistics.names = s.names.size();
  statistics.sequences = s.keeper.sequences();
  statistics.table_entries = s.keeper.table_entries();
  return statistics;
}

uint64_t Engine::finished() const { return state().batcher.finished_jobs(); }

void Engine::wait_for(uint64_t number, std::chrono::nanoseconds limit) {
  if (!state().batcher.wait(number, deadline_in(limit))) state().throw_if_failed();
}

Result<Opened> Engine::open(std::string_view name, std::chrono::milliseconds lease, bool for_move) {
  State& s = state();
  s.throw_if_failed();
  if (auto objection = first_of(validate_name(name), validate_lease(lease))) return *objection;
  const std::scoped_lock lock(s.mutex);
  if (s.names.size() >= s.config.limits.names && !s.names.handle_of(name)) {
    return refuse(Reason::kNoSlots, "name is new, but {} are open, which is the limit", s.names.size());
  }
  if (auto objection = s.check_not_draining()) return *objection;
  s.keeper.hand_over();
  return s.names.open(name, lease, for_move);
}

Result<> Engine::detach(Handle handle, std::chrono::milliseconds lease) {
  return state().call(handle, validate_lease(lease), State::no_check, [&](Name& name) {
    name.detach();
    name.lease = lease;
    name.last_call = Name::Clock::now();
    return std::monostate{};
  });
}

Result<> Engine::close(Handle handle) {
  return state().call(handle, [&](Name&) {
    state().close(handle, Ending::kClosed);
    return std::monostate{};
  });
}

Result<> Engine::rename(CallId call, std::string_view name, std::chrono::milliseconds lease, uint64_t tag,
                        const std::optional<Lineage>& lineage) {
  State& s = state();
  const auto namesake = [&] { return s.names.handle_of(name).value_or(call.handle); };
  const auto check = [&](const Name&) -> Objection {
    if (namesake() == call.handle || s.names.at(namesake()).sequences.empty()) return {};
    return refuse(Reason::kSequenceExists, "name is in use, and has sequences");
  };
  return without_value(s.change(call, first_of(validate_name(name), validate_lease(lease)), check, [&](Name& renamed) {
    renamed.tag = tag;
    if (lineage) {
      renamed.lineage = *lineage;
      renamed.detach();
    }
    if (namesake() != call.handle) s.close(namesake(), Ending::kReopened);
    s.names.rename(call.handle, name, lease);
  }));
}

// A daemon that is draining still answers this, so that its clients learn what has run.
Result<std::vector<Verdict>> Engine::recover(CallId call) {
  State& s = state();
  s.throw_if_failed();
  const std::scoped_lock lock(s.mutex);
  Name* name = s.names.find(call.handle);
  if (!name) return s.names.stale(call.handle);
  name->calls.pass(call.number);
  return name->calls.verdicts();
}

std::vector<NameInfo> Engine::list_names() const {
  const std::scoped_lock lock(state().mutex);
  return state().names.list();
}

Result<Pending> Engine::submit(CallId call, const Step& step) try {
  State& s = state();
  Objection objection = validate(step, s.config.cache, s.config.limits);
  if (const auto fault = step.stream ? s.backend->check_stream(*step.stream) : std::nullopt) {
    objection = first_of(objection, malformed("the step's stream {}", *fault));
  }
  auto job = objection ? nullptr : make_job(step, s.config.cache, s.buffers);
  Job* const ordered = step.stream ? job.get() : nullptr;
  if (ordered) job->stream = s.backend->follow(*step.stream);

  Step whole = step;
  std::vector<Row> rows;
  Result<Pending> result = s.call(
      call, objection, [&](const Name& name) { return s.place_and_check(name, whole, rows); },
      [&](Name& name) { return s.run_step(std::move(job), call, name, whole); },
      [&](Name& name, const Outcome& first) { return s.repeat_step(std::move(job), call, name, step, first); });
  if (!ordered || !result.ok()) return result;

  // A resident kernel is in nobody's stream, so the host waits in its place.
  if (!s.batcher.wait(*ordered, ordered->stream ? &Job::launched : &Job::done)) s.throw_if_failed();
  if (ordered->stream) s.backend->precede(*step.stream);
  return result;
} catch (const std::runtime_error& error) {
  throw EngineError(error.what());
}

Result<Pending> Engine::read_cache(Handle handle, const CacheRead& read) {
  State& s = state();
  CacheRead whole = read;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole); };
  return s.call(handle, validate(read, s.config.cache, s.config.limits), check, [&](Name& name) {
    const Row row{.sequence = whole.sequence, .position = whole.position, .tokens = whole.tokens};
    auto job = make_job(whole, s.config.cache, s.buffers);
    job->outputs.free_pages = s.keeper.free_pages();
    s.enqueue(*job, handle, name, {}, {&row, 1});
    return Pending(s.batcher, std::move(job));
  });
}

Result<> Engine::check(CallId call, const Step& step) {
  State& s = state();
  Step whole = step;
  std::vector<Row> rows;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole, rows); };
  const auto nothing = [](auto&...) { return std::monostate{}; };
  return s.call(call, validate(step, s.config.cache, s.config.limits), check, nothing, nothing);
}

Result<> Engine::check(Handle handle, const CacheRead& read) {
  State& s = state();
  CacheRead whole = read;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole); };
  return s.call(handle, validate(read, s.config.cache, s.config.limits), check, [](Name&) { return std::monostate{}; });
}

Result<> Engine::reserve(CallId call, const std::optional<Step>& step) {
  State& s = state();
  std::optional<Step> whole = step;
  std::vector<Row> rows;
  const Objection objection = step ? validate_outline(*step, s.config.cache, s.config.limits) : Objection{};
  const auto check = [&](const Name& name) { return whole ? s.place_and_check(name, *whole, rows) : Objection{}; };
  return without_value(s.change(call, objection, check, [&](Name& name) {
    whole ? s.keeper.reserve(name.sequences, *whole, name.reservation) : s.keeper.cancel(name.reservation);
  }));
}

Result<uint32_t> Engine::truncate(CallId call, const Truncation& truncation) {
  State& s = state();
  const auto check = [&](const Name& name) { return s.keeper.check(name.sequences, truncation); };
  return s.change(call, validate(truncation, s.config.cache, s.config.limits), check, [&](Name& name) {
    s.keeper.apply(name.sequences, truncation, name.reservation);
    ++name.lineage.changes;
  });
}

Result<> Engine::fork(CallId call, SequenceId source, std::span<const SequenceId> targets,
                      std::optional<uint32_t> length) {
  State& s = state();
  const auto check = [&](const Name& name) { return s.keeper.check_fork(name.sequences, source, targets, length); };
  return without_value(s.change(call, validate_fork(targets, length, s.config.limits), check, [&](Name& name) {
    s.keeper.fork(name.sequences, source, targets, length);
    ++name.lineage.changes;
  }));
}

Result<> Engine::import(CallId call, Handle from, SequenceId sequence, const Lineage& lineage) {
  State& s = state();
  const auto check = [&](const Name& name) -> Objection {
    if (const Name* source = s.names.find(from); !source || !source->sequences.contains(sequence)) {
      return refuse(Reason::kNoSequence, "sequence is {}, but source_handle has no such sequence", sequence);
    }
    if (!name.sequences.contains(sequence)) return {};
    return refuse(Reason::kSequenceExists, "sequence {} is already one of this name's", sequence);
  };
  return without_value(s.change(call, {}, check, [&](Name& name) {
    Name& source = *s.names.find(from);
    s.keeper.transfer(source.sequences, sequence, name.sequences, lineage);
    source.calls.shrink(source.sequences.size());
    ++source.lineage.changes;
    ++name.lineage.changes;
  }));
}

Result<uint32_t> Engine::release(CallId call, std::span<const SequenceId> sequences) {
  State& s = state();
  return s.change(call, {}, State::no_check, [&](Name& name) {
    const size_t before = name.sequences.size();
    for (const SequenceId id : sequences) s.keeper.release(name.sequences, id);
    if (name.sequences.size() == before) return;
    ++name.lineage.changes;
    name.calls.shrink(name.sequences.size());
  });
}

Result<std::vector<SequenceInfo>> Engine::list_sequences(Handle handle, std::span<const SequenceId> only) {
  return state().call(handle, [&](Name& name) { return list_of(name.sequences, only); });
}

std::vector<SequenceInfo> Engine::list_sequences(std::string_view name, std::span<const SequenceId> only) const {
  State& s = state();
  const std::scoped_lock lock(s.mutex);
  const std::optional<Handle> handle = s.names.handle_of(name);
  return handle ? list_of(s.names.at(*handle).sequences, only) : std::vector<SequenceInfo>();
}

std::vector<uint32_t> Engine::lengths(Handle handle, uint32_t layer, std::span<const SequenceId> sequences) const {
  State& s = state();
  std::vector<uint32_t> lengths(sequences.size());
  const std::scoped_lock lock(s.mutex);
  if (const Name* name = s.names.find(handle)) {
    std::ranges::transform(sequences, lengths.begin(),
                           [&](SequenceId id) { return length_of(name->sequences, id, layer); });
  }
  return lengths;
}

void Engine::drain() {
  const std::scoped_lock lock(state().mutex);
  state().draining = true;
}

Buffer Engine::allocate(Memory memory, size_t bytes) {
  state().throw_if_failed();
  return state().buffers.allocate(memory, bytes);
}

Buffer Engine::pin(std::span<std::byte> pages, std::shared_ptr<void> owner) {
  state().throw_if_failed();
  return state().buffers.pin(pages, std::move(owner));
}

void Engine::set_look_ahead(bool looks_ahead) { state().batcher.set_look_ahead(looks_ahead); }

void Engine::hold_for_test(bool held) { state().batcher.hold(held); }

std::optional<abi::Timeline> Engine::timeline_for_test() { return state().backend->timeline(); }

Pending::Pending(Batcher& batcher, std::unique_ptr<Job> job) : batcher_(&batcher), job_(std::move(job)) {}

Pending::Pending(Pending&& other) noexcept = default;

Pending& Pending::operator=(Pending&& other) noexcept {
  const Pending replaced(std::move(*this));
  batcher_ = other.batcher_;
  job_ = std::move(other.job_);
  return *this;
}

Pending::~Pending() {
  if (!job_) return;
  if (batcher_->fork_guard().is_inherited()) {
    std::ignore = job_.release();
  } else {
    batcher_->wait(*job_);
  }
}

bool Pending::wait_for(std::chrono::nanoseconds limit) {
  throw_if_inherited(batcher_->fork_guard());
  return batcher_->wait(*job_, &Job::done, deadline_in(limit)) || batcher_->failure() != nullptr;
}

uint32_t Pending::free_pages() const { return job_->outputs.free_pages; }

uint64_t Pending::number() const { return job_->number; }

const Times& Pending::times() const { return job_->times; }

const Outputs& Pending::wait() & {
  throw_if_inherited(batcher_->fork_guard());
  if (!batcher_->wait(*job_)) throw EngineError(*batcher_->failure());
  return job_->outputs;
}

}  // namespace attnd
