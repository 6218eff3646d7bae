#include "attnd/runtime/engine.h"

#include <algorithm>
#include <set>

#include "attnd/runtime/engine_state.h"
#include "attnd/runtime/save/save.h"

namespace attnd {
namespace {

auto deadline_in(std::chrono::nanoseconds limit) {
  return std::chrono::steady_clock::now() + std::min<std::chrono::nanoseconds>(limit, std::chrono::hours(24));
}

void throw_if_inherited(const ForkGuard& guard) {
  if (guard.is_inherited()) throw EngineError("the engine belongs to the process that forked this one: make a new one");
}

std::vector<SequenceInfo> list_of(const SequenceKeeper& keeper, const SequenceTable& sequences,
                                  std::span<const SequenceId> only) {
  std::vector<SequenceInfo> list;
  const auto add = [&](SequenceId id, const Sequence& sequence) { list.push_back(keeper.describe(id, sequence)); };
  for (const SequenceId id : std::set(only.begin(), only.end())) {
    if (const auto found = sequences.find(id); found != sequences.end()) add(id, found->second);
  }
  if (!only.empty()) return list;
  for (const auto& [id, sequence] : sequences) add(id, sequence);
  std::ranges::sort(list, {}, &SequenceInfo::id);
  return list;
}

Objection check_is_new(const Name& name, SequenceId sequence) {
  if (!name.sequences.contains(sequence)) return {};
  return refuse(Reason::kSequenceExists, "sequence {} is already one of this name's", sequence);
}

Result<> without_value(const Result<uint32_t>& result) { return result.ok() ? Result<>() : result.refusal(); }

}  // namespace

Engine::Engine(EngineConfig config) : state_(std::make_unique<EngineState>(std::move(config))) {}

Engine::~Engine() {
  if (state_->batcher.fork_guard().is_inherited()) std::ignore = state_.release();
}

EngineState& Engine::state() const {
  throw_if_inherited(state_->batcher.fork_guard());
  return *state_;
}

Description Engine::describe() const {
  EngineState& s = state();
  const std::scoped_lock lock(s.mutex);
  return {.version = version(),
          .backend = s.config.backend == BackendChoice::kCuda ? "cuda" : "cpu",
          .device = s.backend->device(),
          .cache = s.config.cache,
          .free_pages = s.keeper.free_pages(),
          .limits = s.config.limits,
          .batch_invariant = s.config.batch_invariant,
          .blocks = s.backend->geometry(0).blocks,
          .groups = s.keeper.describe_groups()};
}

Statistics Engine::statistics() const {
  EngineState& s = state();
  const std::scoped_lock lock(s.mutex);
  Statistics statistics = s.batcher.statistics();
  statistics.names = s.names.size();
  statistics.sequences = s.keeper.sequences();
  statistics.table_entries = s.keeper.table_entries();
  statistics.storage = s.keeper.store().statistics();
  return statistics;
}

uint64_t Engine::finished() const { return state().batcher.finished_jobs(); }

void Engine::wait_for(uint64_t number, std::chrono::nanoseconds limit) {
  if (!state().batcher.wait(number, deadline_in(limit))) state().throw_if_failed();
}

Result<Opened> Engine::open(std::string_view name, std::chrono::milliseconds lease, bool for_move) {
  EngineState& s = state();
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
  return state().call(handle, validate_lease(lease), EngineState::no_check, EngineState::no_preparation,
                      [&](Name& name) {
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
  EngineState& s = state();
  const auto namesake = [&] { return s.names.handle_of(name).value_or(call.handle); };
  const auto check = [&](const Name&) -> Objection {
    if (namesake() == call.handle || s.names.at(namesake()).sequences.empty()) return {};
    return refuse(Reason::kSequenceExists, "name is in use, and has sequences");
  };
  return without_value(s.change(call, first_of(validate_name(name), validate_lease(lease)), check,
                                EngineState::no_preparation, [&](Name& renamed) {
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
  EngineState& s = state();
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
  EngineState& s = state();
  Objection objection = validate(step, s.config.cache, s.config.limits);
  if (const auto fault = step.stream ? s.backend->check_stream(*step.stream) : std::nullopt) {
    objection = first_of(objection, malformed("the step's stream {}", *fault));
  }
  auto job = objection ? nullptr : make_job(step, s.config.cache, s.buffers);
  Job* const ordered = step.stream ? job.get() : nullptr;
  if (ordered) job->stream = s.backend->follow(*step.stream);

  Step whole;
  std::vector<Row> rows;
  Result<Pending> result = s.call(
      call, objection, [&](const Name& name) { return s.place_and_check(name, whole = step, rows); },
      [&](Name& name) { return s.keeper.prepare(name.sequences, whole, name.reservation); },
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
  EngineState& s = state();
  CacheRead whole = read;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole); };
  return s.call(handle, validate(read, s.config.cache, s.config.limits), check, s.bringing_back({&read.sequence, 1}),
                [&](Name& name) {
                  const Row row{.sequence = whole.sequence, .position = whole.position, .tokens = whole.tokens};
                  auto job = make_job(whole, s.config.cache, s.buffers);
                  job->outputs.free_pages = s.keeper.free_pages();
                  s.enqueue(*job, handle, name, {}, {&row, 1});
                  return Pending(s.batcher, std::move(job));
                });
}

Result<> Engine::check(CallId call, const Step& step) {
  EngineState& s = state();
  Step whole;
  std::vector<Row> rows;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole = step, rows); };
  const auto prepare = [&](Name& name) { return s.keeper.prepare(name.sequences, whole, name.reservation); };
  const auto nothing = [](auto&...) { return std::monostate{}; };
  return s.call(call, validate(step, s.config.cache, s.config.limits), check, prepare, nothing, nothing);
}

Result<> Engine::check(Handle handle, const CacheRead& read) {
  EngineState& s = state();
  CacheRead whole = read;
  const auto check = [&](const Name& name) { return s.place_and_check(name, whole); };
  return s.call(handle, validate(read, s.config.cache, s.config.limits), check, s.bringing_back({&read.sequence, 1}),
                [](Name&) { return std::monostate{}; });
}

Result<> Engine::reserve(CallId call, const std::optional<Step>& step) {
  EngineState& s = state();
  std::optional<Step> whole = step;
  std::vector<Row> rows;
  const Objection objection = step ? validate_outline(*step, s.config.cache, s.config.limits) : Objection{};
  const auto check = [&](const Name& name) {
    return whole ? s.place_and_check(name, *whole = *step, rows) : Objection{};
  };
  const auto prepare = [&](Name& name) {
    return whole ? s.keeper.prepare(name.sequences, *whole, name.reservation) : Hindrance();
  };
  return without_value(s.change(call, objection, check, prepare, [&](Name& name) {
    whole ? s.keeper.reserve(name.sequences, *whole, name.reservation) : s.keeper.cancel(name.reservation);
  }));
}

Result<uint32_t> Engine::truncate(CallId call, const Truncation& truncation) {
  EngineState& s = state();
  const auto check = [&](const Name& name) { return s.keeper.check(name.sequences, truncation); };
  return s.change(call, validate(truncation, s.config.cache, s.config.limits), check,
                  s.bringing_back(truncation.sequences), [&](Name& name) {
                    s.keeper.apply(name.sequences, truncation, name.reservation);
                    ++name.lineage.changes;
                  });
}

Result<uint32_t> Engine::keep_paths(CallId call, std::span<const KeptPath> paths) {
  EngineState& s = state();
  std::optional<Pending> copying;
  const auto check = [&](const Name& name) { return s.keeper.check(name.sequences, paths); };
  const auto prepare = [&](Name& name) { return s.keeper.prepare(name.sequences, paths); };
  Result<uint32_t> result = s.change(call, validate(paths, s.config.limits), check, prepare, [&](Name& name) {
    auto job = std::make_unique<Job>();
    job->copies = s.keeper.apply(name.sequences, paths);
    s.enqueue(*job, call.handle, name, {}, {});
    copying.emplace(s.batcher, std::move(job));
    ++name.lineage.changes;
  });
  if (copying) copying->wait();
  return result;
}

Result<uint32_t> Engine::swap_out(CallId call, std::span<const SequenceId> sequences) {
  EngineState& s = state();
  uint64_t last_move = 0;
  const auto check = [&](const Name& name) {
    return SequenceKeeper::check_own_pages(name.sequences, sequences, "one of sequences");
  };
  const auto prepare = [&](Name& name) { return s.keeper.prepare_swap_out(name.sequences, sequences); };
  Result<uint32_t> result = s.change(call, validate_list(sequences, s.config.limits), check, prepare, [&](Name& name) {
    s.keeper.swap_out(name.sequences, sequences);
    last_move = s.keeper.store().queued_moves();
  });
  EngineState::Lock lock(s.mutex);
  s.await_move(lock, last_move);
  return result;
}

Result<uint32_t> Engine::publish(CallId call, SequenceId sequence, std::span<const PageKey> keys) {
  EngineState& s = state();
  const auto check = [&](const Name& name) {
    return SequenceKeeper::check_own_pages(name.sequences, {&sequence, 1}, "sequence");
  };
  return s.change(call, validate(keys, s.config.cache, s.config.limits), check, s.bringing_back({&sequence, 1}),
                  [&](Name& name) { return s.keeper.publish(name.sequences.at(sequence), keys); });
}

Result<uint32_t> Engine::adopt(CallId call, SequenceId sequence, std::span<const PageKey> keys) {
  EngineState& s = state();
  std::optional<Sequence> prefix;
  const auto check = [&](const Name& name) { return check_is_new(name, sequence); };
  const auto prepare = [&](const Name&) {
    prefix.emplace(s.keeper.find_prefix(keys));
    return prefix->lengths[0] > 0 ? s.keeper.prepare_adoption(*prefix) : Hindrance();
  };
  return s.change(call, validate(keys, s.config.cache, s.config.limits), check, prepare, [&](Name& name) {
    const uint32_t tokens = prefix->lengths[0];
    s.keeper.store().count_adoption(keys.size() * s.config.cache.page_size, tokens);
    if (tokens > 0) s.keeper.adopt(name.sequences, sequence, *std::move(prefix));
    name.lineage.changes += tokens > 0;
    return tokens;
  });
}

// It goes a little at a time, so that it holds up no step for long. A twin that takes over a key is still to come.
uint64_t Engine::drop_prefixes() {
  constexpr StoredId kAtOnce = 1024;
  EngineState& s = state();
  s.throw_if_failed();
  PageStore& store = s.keeper.store();
  uint64_t dropped = 0;
  EngineState::Lock lock(s.mutex);
  for (StoredId id = kNotStored;; EngineState::let_others_in(lock)) {
    const uint64_t before = store.stored().published();
    for (const StoredId end = id + std::min(kAtOnce, store.stored().end() - id); id < end; ++id) store.unpublish(id);
    dropped += before - store.stored().published();
    if (id == store.stored().end()) return dropped;
  }
}

Result<Contents> Engine::save(const Sink& sink, std::optional<Handle> only) { return save::save(state(), sink, only); }

Result<Contents> Engine::restore(const Source& source, std::optional<Handle> into, const Confirmation& confirm) {
  return save::restore(state(), source, into, confirm);
}

Result<> Engine::fork(CallId call, SequenceId source, std::span<const SequenceId> targets,
                      std::optional<uint32_t> length) {
  EngineState& s = state();
  const auto check = [&](const Name& name) { return s.keeper.check_fork(name.sequences, source, targets, length); };
  return without_value(s.change(call, validate_fork(targets, length, s.config.limits), check,
                                s.bringing_back({&source, 1}), [&](Name& name) {
                                  s.keeper.fork(name.sequences, source, targets, length);
                                  ++name.lineage.changes;
                                }));
}

Result<> Engine::import(CallId call, Handle from, SequenceId sequence, const Lineage& lineage) {
  EngineState& s = state();
  const auto check = [&](const Name& name) -> Objection {
    if (const Name* source = s.names.find(from); !source || !source->sequences.contains(sequence)) {
      return refuse(Reason::kNoSequence, "sequence is {}, but source_handle has no such sequence", sequence);
    }
    return check_is_new(name, sequence);
  };
  return without_value(s.change(call, {}, check, EngineState::no_preparation, [&](Name& name) {
    Name& source = *s.names.find(from);
    s.keeper.transfer(source.sequences, sequence, name.sequences, lineage);
    source.calls.shrink(source.sequences.size());
    ++source.lineage.changes;
    ++name.lineage.changes;
  }));
}

Result<uint32_t> Engine::release(CallId call, std::span<const SequenceId> sequences) {
  EngineState& s = state();
  return s.change(call, {}, EngineState::no_check, EngineState::no_preparation, [&](Name& name) {
    const size_t before = name.sequences.size();
    for (const SequenceId id : sequences) s.keeper.release(name.sequences, id);
    if (name.sequences.size() == before) return;
    ++name.lineage.changes;
    name.calls.shrink(name.sequences.size());
  });
}

Result<std::vector<SequenceInfo>> Engine::list_sequences(Handle handle, std::span<const SequenceId> only) {
  return state().call(handle, [&](Name& name) { return list_of(state().keeper, name.sequences, only); });
}

std::vector<SequenceInfo> Engine::list_sequences(std::string_view name, std::span<const SequenceId> only) const {
  EngineState& s = state();
  const std::scoped_lock lock(s.mutex);
  const std::optional<Handle> handle = s.names.handle_of(name);
  return handle ? list_of(s.keeper, s.names.at(*handle).sequences, only) : std::vector<SequenceInfo>();
}

std::vector<uint32_t> Engine::lengths(Handle handle, uint32_t layer, std::span<const SequenceId> sequences) const {
  EngineState& s = state();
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
