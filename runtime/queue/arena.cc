#include "attnd/runtime/queue/arena.h"

#include <algorithm>
#include <utility>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/command.h"

namespace attnd {

bool Arena::has_room(size_t bytes) const { return used_ + bytes <= abi::kArenaBytes; }

void Arena::clear() {
  used_ = sent_ = 0;
  ++generation_;
  constants_.clear();
}

uint32_t Arena::place(std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, memory_ + used_);
  return std::exchange(used_, used_ + round_up(bytes.size(), abi::kArenaAlignment));
}

uint32_t Arena::place(Plan& plan) {
  if (holds(plan)) return plan.arena_offset;
  std::byte* items_end = std::ranges::copy(std::as_bytes(std::span(plan.items)), memory_ + used_).out;
  std::ranges::copy(std::as_bytes(std::span(plan.tables)), items_end);
  plan.arena_generation = generation_;
  plan.arena_offset = std::exchange(used_, used_ + round_up(plan.bytes(), abi::kArenaAlignment));
  return plan.arena_offset;
}

uint32_t Arena::place(const std::vector<float>& constants) {
  if (constants.empty()) return 0;
  const auto [entry, is_new] = constants_.try_emplace(constants);
  if (is_new) entry->second = place(std::as_bytes(std::span(constants)));
  return entry->second;
}

Arena::Range Arena::take_unsent() {
  const uint32_t offset = std::exchange(sent_, used_);
  return {offset, used_ - offset};
}

}  // namespace attnd
