// attnd as a library: one paged K/V cache and the backend that attends over it.
//
// The calls are those of attention.proto, with its ordering and refusals. Any thread may make any of them. Once the
// backend has failed, every call but `describe`, `statistics`, `list_names`, `finished` and `drain` throws EngineError.
// So does every call in the child of a fork(), where destroying an engine, a Pending or a Buffer does nothing.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "attnd/kernels/abi/timeline.h"
#include "attnd/runtime/buffer.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/result.h"
#include "attnd/runtime/step.h"

namespace attnd {

class Batcher;
struct EngineState;
struct Job;

const char* version();

// An accepted step or cache read. It must not outlive its engine. Destroying it waits until the work is over.
class Pending {
 public:
  Pending(Batcher& batcher, std::unique_ptr<Job> job);
  Pending(Pending&& other) noexcept;
  Pending& operator=(Pending&& other) noexcept;
  ~Pending();

  // Blocks until the results are there. They last as long as this object. Throws EngineError if the backend fails.
  // One thread at a time may wait on one Pending.
  const Outputs& wait() &;
  // Waits that long at most, up to a day. True if `wait` would now return or throw at once.
  bool wait_for(std::chrono::nanoseconds limit);
  // As in the results, but known at once.
  uint32_t free_pages() const;
  // Steps and reads are numbered from 1 as they are accepted, and finish in that order.
  uint64_t number() const;
  // With EngineConfig::keeps_times, once `wait` has returned.
  const Times& times() const;

 private:
  Batcher* batcher_;
  std::unique_ptr<Job> job_;
};

class Engine {
 public:
  // Throws EngineError, with one line that names the cause: a bad setting, no usable GPU, too little memory.
  explicit Engine(EngineConfig config);
  ~Engine();

  Description describe() const;
  Statistics statistics() const;
  // The Pending::number of the last step or read that is finished.
  uint64_t finished() const;
  // Waits that long at most for the step or read with that number, which may be another thread's.
  void wait_for(uint64_t number, std::chrono::nanoseconds limit);

  // A lease of 0 never ends.
  Result<Opened> open(std::string_view name, std::chrono::milliseconds lease = {}, bool for_move = false);
  Result<> detach(Handle handle, std::chrono::milliseconds lease = {});
  Result<> close(Handle handle);
  Result<> rename(CallId call, std::string_view name, std::chrono::milliseconds lease = {}, uint64_t tag = 0,
                  const std::optional<Lineage>& lineage = {});
  Result<std::vector<Verdict>> recover(CallId call);
  std::vector<NameInfo> list_names() const;

  // Validates the step, gives it its place in the order and hands it to the backend, without waiting for it.
  // Every later call sees the step, so dependent steps can be submitted back to back.
  Result<Pending> submit(CallId call, const Step& step);
  Result<Pending> read_cache(Handle handle, const CacheRead& read);
  // The refusal that those two would give now, which a numbered step then keeps. Like any call, it renews the lease.
  // If there is none, it has brought back what the call needs from the host tier, so that the call is unlikely to wait.
  Result<> check(CallId call, const Step& step);
  Result<> check(Handle handle, const CacheRead& read);
  // The same, but it ignores the tensors' data, and keeps what the step needs from other names.
  Result<> reserve(CallId call, const std::optional<Step>& step);

  Result<> fork(CallId call, SequenceId source, std::span<const SequenceId> targets,
                std::optional<uint32_t> length = std::nullopt);
  Result<> import(CallId call, Handle from, SequenceId sequence, const Lineage& lineage);
  // These four return the number of free pages. The first two return once their copies are made.
  Result<uint32_t> keep_paths(CallId call, std::span<const KeptPath> paths);
  Result<uint32_t> swap_out(CallId call, std::span<const SequenceId> sequences);
  Result<uint32_t> truncate(CallId call, const Truncation& truncation);
  Result<uint32_t> release(CallId call, std::span<const SequenceId> sequences);
  // All of them, or those that are among `only`. The second needs no handle, and has none for a name that is not open.
  Result<std::vector<SequenceInfo>> list_sequences(Handle handle, std::span<const SequenceId> only = {});
  std::vector<SequenceInfo> list_sequences(std::string_view name, std::span<const SequenceId> only = {}) const;
  // Each sequence's length in the layer. It is 0 where there is none to give.
  std::vector<uint32_t> lengths(Handle handle, uint32_t layer, std::span<const SequenceId> sequences) const;

  // These two return a number of tokens: those that are now published, and those of the new sequence. With 0, there is
  // no new sequence.
  Result<uint32_t> publish(CallId call, SequenceId sequence, std::span<const PageKey> keys);
  Result<uint32_t> adopt(CallId call, SequenceId sequence, std::span<const PageKey> keys);
  // Returns the number of pages that were published. Sequences keep theirs.
  uint64_t drop_prefixes();

  // Saves every name, or that handle's, as it is now, and the published prefixes. Other calls go on meanwhile.
  Result<Contents> save(const Sink& sink, std::optional<Handle> only = {});
  // Adds what was saved, or else changes nothing. With a handle, it adds the sequences of one name to the handle's:
  // those of the only name that was saved, or else of the one that is called the same. The room is kept while
  // `confirm` runs.
  Result<Contents> restore(const Source& source, std::optional<Handle> into = {}, const Confirmation& confirm = {});

  // From now on, calls that would be accepted are refused as draining. Accepted work still completes.
  void drain();

  // Mapped or device memory, for tensors that are read and written in place. Throws EngineError if there is too little.
  Buffer allocate(Memory memory, size_t bytes);
  // Makes whole pages of the caller's into mapped memory. The engine holds `owner` until it has unpinned them, which
  // is some time after the Buffer is destroyed. Throws EngineError if they cannot be pinned.
  Buffer pin(std::span<std::byte> pages, std::shared_ptr<void> owner);

  // Overrides the config's, from the next step on.
  void set_look_ahead(bool looks_ahead);

  // For attnd's own tests: while held, the backend takes no command, so the ring fills and steps queue behind it.
  void hold_for_test(bool held);
  // Likewise, with the hook that keeps it, on a GPU.
  std::optional<abi::Timeline> timeline_for_test();

 private:
  EngineState& state() const;

  std::unique_ptr<EngineState> state_;
};

}  // namespace attnd
