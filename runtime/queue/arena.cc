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
  tables_.clear();
}

uint32_t Arena::take(size_t bytes) { return std::exchange(used_, used_ + round_up(bytes, abi::kArenaAlignment)); }

uint32_t Arena::place(std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, memory_ + used_);
  return take(bytes.size());
}

uint32_t Arena::place(const TableRange& table) {
  constexpr uint32_t kEntryBytes = sizeof(PageId);
  const uint32_t room = room_for(table);
  Placement& held = tables_[table.id];
  const uint32_t missing = table.end() - std::min(table.end(), held.end);
  const bool can_grow = held.first <= table.first && table.first <= held.end && table.end() <= held.limit;
  if (!can_grow || missing * sizeof(abi::Patch) > size_t{room} * kEntryBytes) {
    held = {take(size_t{room} * kEntryBytes) / kEntryBytes - table.first, table.first, table.first, table.first + room};
  }
  if (table.end() <= held.end) return held.origin;

  const auto added = table.part(held.end, table.end()).pages;
  const uint32_t offset = (held.origin + std::exchange(held.end, table.end())) * kEntryBytes;
  if (offset >= sent_) {
    std::ranges::copy(std::as_bytes(added), memory_ + offset);
  } else {
    for (uint32_t i = 0; i < added.size(); ++i) patches_.push_back({offset + i * kEntryBytes, added[i]});
  }
  return held.origin;
}

uint32_t Arena::place(Plan& plan) {
  if (holds(plan)) return plan.arena_offset;
  plan.arena_generation = generation_;
  plan.arena_offset = take(plan.own_bytes());

  std::vector<uint32_t> origins;
  origins.reserve(plan.tables.size());
  for (const TableRange& table : plan.tables) origins.push_back(place(table) - plan.arena_offset / sizeof(PageId));
  auto* to = reinterpret_cast<abi::Item*>(memory_ + plan.arena_offset);
  for (abi::Item item : plan.items) {
    if (item.has_row()) item.table = origins[item.table];
    *to++ = item;
  }
  std::ranges::copy(plan.words, reinterpret_cast<uint32_t*>(to));
  return plan.arena_offset;
}

uint32_t Arena::place(const std::vector<float>& constants) {
  if (constants.empty()) return 0;
  const auto [entry, is_new] = constants_.try_emplace(constants);
  if (is_new) entry->second = place(std::as_bytes(std::span(constants)));
  return entry->second;
}

Arena::Upload Arena::take_unsent() {
  const Upload upload{sent_, used_ - sent_, static_cast<uint32_t>(patches_.size())};
  place(std::as_bytes(std::span(patches_)));
  patches_.clear();
  sent_ = used_;
  return upload;
}

}  // namespace attnd
