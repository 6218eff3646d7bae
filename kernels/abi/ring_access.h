// The host's loads and stores on the ring, each with the ordering that the other side relies on.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <optional>

#include "attnd/kernels/abi/ring.h"

namespace attnd::abi {

using CommandWords = std::array<uint32_t, kSlotWords>;

// Leaves the ring as if every command before `first` had come and gone.
inline void reset(Ring& ring, uint64_t first) {
  ring = {};
  for (Slot& slot : ring.slots) std::ranges::fill(slot.words, tagged(0, first - 1));
}

inline void publish(Ring& ring, uint64_t number, const Command& command) {
  const auto payload = std::bit_cast<CommandWords>(command);
  Slot& slot = ring.slots[number % kCommandSlots];
  // Release: the backend must see the tensors and the arena before it sees the command.
  for (uint32_t i = 0; i < kSlotWords; ++i) {
    std::atomic_ref(slot.words[i]).store(tagged(payload[i], number), std::memory_order_release);
  }
}

inline std::optional<Command> try_fetch(Ring& ring, uint64_t number) {
  CommandWords payload;
  Slot& slot = ring.slots[number % kCommandSlots];
  for (uint32_t i = 0; i < kSlotWords; ++i) {
    const uint64_t word = std::atomic_ref(slot.words[i]).load(std::memory_order_acquire);
    if (!has_tag(word, number)) return std::nullopt;
    payload[i] = static_cast<uint32_t>(word);
  }
  return std::bit_cast<Command>(payload);
}

inline void acknowledge(Ring& ring, uint64_t number) {
  // Release: whoever sees the acknowledgement must see the command's outputs.
  std::atomic_ref(ring.acknowledgements[number % kCommandSlots].completed).store(number + 1, std::memory_order_release);
}

inline bool is_complete(Ring& ring, uint64_t number) {
  return std::atomic_ref(ring.acknowledgements[number % kCommandSlots].completed).load(std::memory_order_acquire) >
         number;
}

inline void report_stray(Ring& ring, uint64_t number, uint32_t token) {
  std::atomic_ref(ring.acknowledgements[number % kCommandSlots].stray).store(stray(number, token));
}

// For a complete command: a token whose late position was out of bounds.
inline std::optional<uint32_t> stray_token(Ring& ring, uint64_t number) {
  const uint64_t word = std::atomic_ref(ring.acknowledgements[number % kCommandSlots].stray).load();
  const uint32_t token = word % (1U << kStrayTokenBits);
  return word == stray(number, token) ? std::optional(token) : std::nullopt;
}

inline bool has_begun(Ring& ring, uint64_t number) { return std::atomic_ref(ring.begun).load() > number; }

inline void set_control(Ring& ring, Control control) {
  std::atomic_ref(ring.control).store(control, std::memory_order_release);
}

inline Control control(Ring& ring) { return std::atomic_ref(ring.control).load(std::memory_order_acquire); }

inline LookAhead look_ahead(Ring& ring) {
  return {std::atomic_ref(ring.look_ahead.guessed_tiles).load(), std::atomic_ref(ring.look_ahead.used_tiles).load()};
}

inline uint64_t parks(Ring& ring) { return std::atomic_ref(ring.parks).load(std::memory_order_acquire); }

}  // namespace attnd::abi
