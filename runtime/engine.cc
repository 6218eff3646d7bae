#include "attnd/runtime/engine.h"

#include <algorithm>
#include <set>

#include "attnd/runtime/engine_state.h"

namespace attnd {
namespace {

auto deadline_in(std::chrono::nanoseconds limit) {
  return std::chrono::steady_clock::now() + std::min<std::chrono::nanoseconds>(limit, std::chrono::hours(24));
}

void throw_if_inherited(const ForkGuard& guard) {
  if (guard.is_inherited()) throw EngineError("the engine belongs to the process that forked this one: make a new one");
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
