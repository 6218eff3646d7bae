// The ring's one writer. It turns a plan and its jobs into a command, and works out what that command must wait for.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "attnd/kernels/abi/ring.h"
#include "attnd/runtime/queue/arena.h"
#include "attnd/runtime/queue/job.h"
#include "attnd/runtime/queue/prefetch_hint.h"

namespace attnd {

class RingWriter {
 public:
  // `places` is by layer, and must outlive it.
  RingWriter(abi::Ring& ring, std::byte* arena, std::span<const LayerPlace> places, uint64_t first_command);

  // Commands [oldest, next) are in flight, as of the last `retire`.
  uint64_t oldest() const { return oldest_; }
  uint64_t next() const { return next_; }
  bool is_idle() const { return oldest_ == next_; }
  // For a command, and the upload that it may need.
  bool has_room() const { return next_ - oldest_ + 2 <= abi::kCommandSlots; }
  uint64_t tiles_in_flight() const;

  void retire();
  // False, with nothing sent, if it must wait for commands in flight.
  // With `looks_ahead`, it guesses that the one job's rows come again in the next layer.
  bool try_send(Plan& plan, std::span<Job* const> jobs, bool looks_ahead = false);

 private:
  void clear_arena();
  // The command waits for all before `needs`.
  void publish(abi::Command command, uint64_t needs, uint64_t tiles);

  abi::Ring& ring_;
  std::span<const LayerPlace> places_;
  Arena arena_;
  PrefetchHints hints_;
  uint64_t oldest_;
  uint64_t next_;
  std::array<uint64_t, abi::kCommandSlots> tiles_ = {};

  // Commands on different layers touch different bytes, and so may overlap. Each of these is a command's number plus 1.
  std::vector<uint64_t> last_on_layer_;
  uint64_t last_for_all_ = 0;  // the last upload, copy or fence
  uint64_t last_clearing_ = 0;
};

}  // namespace attnd
