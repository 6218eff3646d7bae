// The command ring: host memory that the backend polls. Every word has one writer, as PCIe has no atomics.
//
// Commands are numbered with 64 bits, and command n uses slot n % kCommandSlots, with that slot's scratch. Every block
// takes part in every command, in order; so when one command is complete, all before it are.
#pragma once

#include <cstdint>

#include "attnd/kernels/abi/command.h"

namespace attnd::abi {

constexpr uint32_t kSlotWords = 32;
static_assert(sizeof(Command) == kSlotWords * sizeof(uint32_t), "a warp fetches a command with one load");

// Each 32 bits of a command travel with a tag made of its number. A reader that finds the tag in every word has the
// whole command, so the poll and the fetch are one trip across PCIe.
struct alignas(256) Slot {
  uint64_t words[kSlotWords];
};

constexpr uint64_t tagged(uint32_t payload, uint64_t number) { return number << 32 | payload; }
constexpr bool has_tag(uint64_t word, uint64_t number) { return word >> 32 == static_cast<uint32_t>(number); }

// What the host asks of the backend.
enum class Control : uint32_t {
  kRun,
  kHold,   // take no new command
  kLeave,  // finish the commands taken, and stop
  kAbort,  // stop at once: the way out of every spin
};

struct alignas(128) Acknowledgement {
  uint64_t completed;  // one more than the number of the slot's last complete command
  uint64_t stray;      // written before it, by any block that met a late position out of bounds
};

constexpr uint32_t kStrayTokenBits = 20;
constexpr uint64_t stray(uint64_t command, uint32_t token) { return (command + 1) << kStrayTokenBits | token; }

// Counts of tiles since the backend started.
struct LookAhead {
  uint64_t guessed_tiles;  // fetched into shared memory before their command came
  uint64_t used_tiles;     // those of them that it wanted
};

struct Ring {
  // Written by the host.
  Slot slots[kCommandSlots];
  alignas(128) Control control;

  // Written by the backend.
  Acknowledgement acknowledgements[kCommandSlots];
  alignas(128) uint64_t parks;        // how many launches of the kernel have decided to leave
  uint64_t begun;                     // one more than the last command whose own launch has started all its blocks
  alignas(128) LookAhead look_ahead;  // as of when the ring last ran empty
  uint64_t wide_vectors;              // appended to a packed pool; it may lag a command behind
};

}  // namespace attnd::abi
