// What an engine holds, and the order in which a call is checked, refused or applied.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "attnd/common/on_exit.h"
#include "attnd/runtime/cache/names.h"
#include "attnd/runtime/cache/shape_cache.h"
#include "attnd/runtime/engine.h"
#include "attnd/runtime/queue/batcher.h"
#include "attnd/runtime/queue/page_copier.h"
#include "attnd/runtime/validate.h"

namespace attnd {

// A save or a restore. It holds pages that would otherwise be free, or that a step could write to without a copy.
class Borrower {
 public:
  enum class Answer : uint8_t { kNo, kSoon, kGivenBack };

  // Under the lock, for a call that is short of pages. After kSoon, it notifies `borrower_has_progressed`.
  virtual Answer ask_for_pages() = 0;

 protected:
  ~Borrower() = default;
};

struct EngineState {
  using Lock = std::unique_lock<std::mutex>;

  explicit EngineState(EngineConfig settings);

  void throw_if_failed() const {
    if (const std::string* cause = batcher.failure()) throw EngineError(*cause);
  }

  Objection check_not_draining() const {
    if (!draining) return {};
    return refuse(Reason::kDraining, "the daemon is shutting down, and takes no new work");
  }

  // The frame of every call with a handle. Under the lock, it gives the first refusal that applies, or else acts.
  // `objection` is what is wrong with the call by itself; `check` finds what is wrong given the name, and `prepare`
  // gets its pages ready. If that takes copies, it waits for them without the lock, and starts again. A numbered call
  // that has come before gets its refusal again, or else goes to `repeat`.
  template <typename Check, typename Prepare, typename Act, typename Repeat>
  auto call(CallId id, const Objection& own_objection, Check check, Prepare prepare, Act act, Repeat repeat)
      -> Result<std::invoke_result_t<Act, Name&>> {
    throw_if_failed();
    Lock lock(mutex);
    const OnExit start_copies([&] { wake_mover(); });
    std::optional<Name::Clock::time_point> short_since;
    while (true) {
      Objection objection = own_objection;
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
      const Hindrance hindrance = objection ? Hindrance(std::move(objection)) : prepare(*name);
      if (!hindrance) return act(*name);
      if (hindrance.objection) {
        if (hindrance.objection->reason == Reason::kNoPages && ask_borrowers(lock, short_since)) continue;
        name->calls.record({id.number, hindrance.objection});
        return *hindrance.objection;
      }
      await_move(lock, hindrance.awaited_move);
    }
  }

  // For a call that takes no number.
  template <typename Check, typename Prepare, typename Act>
  auto call(Handle handle, const Objection& objection, Check check, Prepare prepare, Act act) {
    return call(handle, objection, check, prepare, act, [&](Name& name, const Outcome&) { return act(name); });
  }

  template <typename Act>
  auto call(Handle handle, Act act) {
    return call(handle, {}, no_check, no_preparation, act);
  }

  // For a change that is not a step. It returns the count that `act` does, or else the number of free pages.
  template <typename Check, typename Prepare, typename Act>
  Result<uint32_t> change(CallId id, const Objection& objection, Check check, Prepare prepare, Act act) {
    const auto act_once = [&](Name& name) {
      uint32_t count = 0;
      if constexpr (std::is_void_v<decltype(act(name))>) {
        act(name);
        count = keeper.free_pages();
      } else {
        count = act(name);
      }
      name.calls.record({.call = id.number, .count = count});
      return count;
    };
    return call(id, objection, check, prepare, act_once, [](Name&, const Outcome& first) { return first.count; });
  }

  static Objection no_check(const Name& /*name*/) { return {}; }
  static Hindrance no_preparation(const Name& /*name*/) { return {}; }
  // The preparation of a call that needs these sequences' pages in the pool.
  auto bringing_back(std::span<const SequenceId> ids) {
    return [this, ids](Name& name) { return keeper.bring_back(name.sequences, ids); };
  }

  // These two first fill in what the call leaves to the engine.
  Objection place_and_check(const Name& name, Step& step, std::vector<Row>& rows) const;
  Objection place_and_check(const Name& name, CacheRead& read) const;

  // The work's layer group is filled in.
  void enqueue(Job& job, Handle handle, Name& name, Work work, std::span<const Row> rows, bool writes_alone = true);
  Pending run_step(std::unique_ptr<Job> job, CallId id, Name& name, const Step& step);

  // The step has appended its tokens, so this only attends and reads them back.
  Result<Pending> repeat_step(std::unique_ptr<Job> job, CallId id, Name& name, Step step, const Outcome& first);

  void close(Handle handle, Ending ending);
  void close_expired();

  // These need the lock, which they let go of while they wait.
  void wake_mover();
  void await_move(Lock& lock, uint64_t move);
  // For long work, between its pieces. A mutex that is taken again at once would starve the other calls.
  static void let_others_in(Lock& lock);
  // Whether a call that is short of pages should try again. `since` is for its own use, and starts empty.
  bool ask_borrowers(Lock& lock, std::optional<Name::Clock::time_point>& since);
  // Without the lock. False if it was stopped, or the backend failed.
  bool await_job(uint64_t number, const std::stop_token& stop = {});

  // The engine's own threads. No step waits for the first, and the second makes the PageStore's copies.
  void watch(const std::stop_token& stop);
  void move_pages(const std::stop_token& stop);

  EngineConfig config;
  std::unique_ptr<Backend> backend;
  BufferPool buffers;
  Batcher batcher;

  std::mutex mutex;  // orders the calls; taken before the batcher's
  Names names;
  SequenceKeeper keeper;
  ShapeCache shapes;
  bool draining = false;
  uint64_t last_job = 0;
  std::list<Borrower*> borrowers;
  std::condition_variable borrower_has_progressed;

  PageCopier copier;
  std::condition_variable_any moves_are_queued;
  std::condition_variable moves_have_finished;
  uint64_t announced_moves = 0;
  uint64_t job_before_moves = 0;  // the last that may touch their pages

  std::jthread watcher;
  std::jthread mover;  // only with a host tier
};

}  // namespace attnd
