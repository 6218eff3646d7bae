// The host's copy of the arena. It fills from the front, and starts again, empty, once the ring has drained.
// A plan or a set of constants is therefore written and uploaded once, however many commands use it. So is each entry
// of a page table, however many plans use it.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "attnd/runtime/plan/plan.h"

namespace attnd {

class Arena {
 public:
  struct Upload {
    uint32_t offset;
    uint32_t bytes;
    uint32_t patches;
  };

  explicit Arena(std::byte* memory) : memory_(memory) {}

  bool holds(const Plan& plan) const { return plan.arena_generation == generation_; }
  bool has_room(size_t bytes) const;
  // No command may still use what was placed.
  void clear();

  // Each returns an offset. There must be room.
  uint32_t place(std::span<const std::byte> bytes);
  uint32_t place(Plan& plan);
  uint32_t place(const std::vector<float>& constants);

  // What has been placed since the last call. It may take up to kArenaAlignment bytes more.
  Upload take_unsent();

 private:
  // The arena has entries [first, end) of a table, and room for those up to `limit`.
  struct Placement {
    uint32_t origin = 0;  // the word where entry 0 would be, modulo 2^32
    uint32_t first = 0;
    uint32_t end = 0;
    uint32_t limit = 0;
  };

  uint32_t take(size_t bytes);
  // Returns its origin.
  uint32_t place(const TableRange& table);

  std::byte* memory_;
  uint32_t used_ = 0;
  uint32_t sent_ = 0;
  uint64_t generation_ = 1;
  std::map<std::vector<float>, uint32_t> constants_;
  std::unordered_map<uint64_t, Placement> tables_;  // by id
  std::vector<abi::Patch> patches_;
};

}  // namespace attnd
