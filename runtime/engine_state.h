// What an engine holds, and the order in which a call is checked, refused or applied.
#pragma once

#include <mutex>
#include <thread>

#include "attnd/runtime/cache/names.h"
#include "attnd/runtime/cache/shape_cache.h"
#include "attnd/runtime/engine.h"
#include "attnd/runtime/queue/batcher.h"
#include "attnd/runtime/validate.h"

namespace attnd {

struct Engine::State {
  explicit State(EngineConfig settings);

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
  Objection place_and_check(const Name& name, Step& step, std::vector<Row>& rows) const;
  Objection place_and_check(const Name& name, CacheRead& read) const;

  void enqueue(Job& job, Handle handle, Name& name, Work work, std::span<const Row> rows, bool writes_alone = true);
  Pending run_step(std::unique_ptr<Job> job, CallId id, Name& name, const Step& step);

  // The step has appended its tokens, so this only attends and reads them back.
  Result<Pending> repeat_step(std::unique_ptr<Job> job, CallId id, Name& name, Step step, const Outcome& first);

  void close(Handle handle, Ending ending);
  void close_expired();

  // The engine's own thread, which no step waits for.
  void watch(const std::stop_token& stop);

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

}  // namespace attnd
