// A warp's place in the relay, and the command there, of which each lane holds a word.
#pragma once

#include <cstddef>
#include <cstring>

#include "attnd/kernels/cuda/ptx/ordering.cuh"
#include "attnd/kernels/cuda/resident/launch.h"

// A member of a RelayReader's abi::Command.
#define ATTND_FIELD(reader, member) \
  (reader).template field<decltype(abi::Command{}.member)>(offsetof(abi::Command, member))

namespace attnd::cuda {

class RelayReader {
 public:
  ATTND_DEVICE explicit RelayReader(const Launch& launch)
      : launch_(launch),
        number_(launch.is_single ? launch.single.number : load_relaxed_gpu(launch.relay->first_command)) {}

  // Calls `between_polls` until the command is there. False if the kernel is leaving, which it does only when every
  // command that was relayed is complete.
  template <typename Idle>
  ATTND_DEVICE bool await(Idle between_polls) {
    if (launch_.is_single) {
      word_ = reinterpret_cast<const uint32_t*>(&launch_.single.command)[lane()];
      return number_ == launch_.single.number;
    }
    const Relay& relay = *launch_.relay;
    while (true) {
      const uint64_t parks = load_relaxed_gpu(relay.parks);
      idle_before_ = load_relaxed_gpu(relay.idle_before);
      const uint64_t word = load_acquire_gpu(relay.slots[number_ % abi::kCommandSlots].words[lane()]);
      word_ = static_cast<uint32_t>(word);
      if (__all_sync(kAllLanes, abi::has_tag(word, number_))) return true;
      if (__any_sync(kAllLanes, parks == launch_.number)) return false;
      // A command may be over without its stagers, and its slot taken by a later one.
      if (__any_sync(kAllLanes, static_cast<int32_t>((word >> 32) - number_) > 0)) ++number_;
      between_polls();
    }
  }

  ATTND_DEVICE void move_on() { ++number_; }

  // For `between_polls`: whether the ring is empty, and every command complete. If so, it sees their writes.
  ATTND_DEVICE bool finds_all_idle() const {
    return __all_sync(kAllLanes, idle_before_ == number_) && load_acquire_gpu(launch_.relay->idle_before) != 0;
  }

  ATTND_DEVICE uint64_t number() const { return number_; }
  ATTND_DEVICE uint32_t word() const { return word_; }

  template <typename T>
  ATTND_DEVICE T field(size_t offset) const {
    uint64_t bits = from_lane(word_, offset / 4) >> offset % 4 * 8;
    if constexpr (sizeof(T) == 8) bits |= uint64_t{from_lane(word_, offset / 4 + 1)} << 32;
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }

 private:
  const Launch& launch_;
  uint64_t number_;
  uint64_t idle_before_;
  uint32_t word_;
};

}  // namespace attnd::cuda
