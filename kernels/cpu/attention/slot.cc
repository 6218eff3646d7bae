#include "attnd/kernels/cpu/attention/slot.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace attnd::cpu {
namespace {

using abi::PackedGroup;
using abi::PackedHeader;

constexpr uint32_t kRunBytes = 16;  // what an unpacked pool keeps contiguous
constexpr uint32_t kMostSpan = PackedGroup::of(abi::kMaxHeadDim).span;

template <typename T>
T get(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void put(void* to, auto value) { std::memcpy(to, &value, sizeof value); }

// Calls `visit` with the first value, the body and the tail of each of a vector's spans.
void for_each_span(const Slot& slot, auto visit) {
  const auto& [layout, bodies, position, head, side] = slot;
  for (uint32_t first = 0; first < layout.head_dim; first += layout.group().span) {
    visit(first, bodies + layout.body_offset(position, first),
          bodies + layout.tail_offset(head, side, position, first));
  }
}

PackedHeader header_for(std::span<const uint8_t> high) {
  const auto exponent = [](uint8_t byte) -> uint32_t { return byte & 0x7F; };
  const auto misses = [&](uint32_t base) { return [=](uint8_t byte) { return exponent(byte) - base > 7; }; };
  const auto [lowest, highest] = std::ranges::minmax(high, {}, exponent);
  PackedHeader header = abi::choose_base(exponent(lowest), exponent(highest),
                                         [&](uint32_t base) { return std::ranges::count_if(high, misses(base)); });
  header.patched = (std::ranges::find_if(high, misses(header.base)) - high.begin()) % high.size();
  header.high_byte = high[header.patched];
  return header;
}

uint32_t pack(const Slot& to, const std::byte* bits) {
  const PackedGroup group = to.layout.group();
  const uint32_t slot = to.position % PackedGroup::kSlots;
  uint32_t wide_spans = 0;
  for_each_span(to, [&](uint32_t first, std::byte* body, std::byte* tail) {
    std::array<uint8_t, kMostSpan> high;
    for (uint32_t i = 0; i < group.span; ++i) {
      body[PackedGroup::low_byte(slot, i)] = bits[2 * (first + i)];
      high[i] = static_cast<uint8_t>(bits[2 * (first + i) + 1]);
    }
    const PackedHeader header = header_for({high.data(), group.span});
    put(body + group.header(slot), header);
    wide_spans += header.is_wide;
    for (uint32_t i = 0; i < group.span; i += 8) {
      const auto [a, b] = get<std::array<uint32_t, 2>>(&high[i]);
      put(body + PackedGroup::nibbles(slot, i),
          abi::join_nibbles(abi::codes_of(header.base, a), abi::codes_of(header.base, b), abi::kBodyBits));
      if (header.is_wide != 0) put(tail + PackedGroup::tail_nibbles(slot, i), abi::join_nibbles(a, b, abi::kTailBits));
    }
  });
  return wide_spans;
}

void restore(const Slot& from, std::byte* bits) {
  const PackedGroup group = from.layout.group();
  const uint32_t slot = from.position % PackedGroup::kSlots;
  for_each_span(from, [&](uint32_t first, const std::byte* body, const std::byte* tail) {
    const auto header = get<PackedHeader>(body + group.header(slot));
    std::array<std::byte, kMostSpan> low;
    std::array<std::byte, kMostSpan> high;
    for (uint32_t i = 0; i < group.span; i += 8) {
      const auto nibbles = get<uint32_t>(body + PackedGroup::nibbles(slot, i));
      const uint32_t more = header.is_wide != 0 ? get<uint32_t>(tail + PackedGroup::tail_nibbles(slot, i)) : 0;
      std::memcpy(&low[i], body + PackedGroup::low_byte(slot, i), 8);
      for (const uint32_t second : {0, 1}) {
        const uint32_t in_body = abi::split_nibbles(nibbles, second, abi::kBodyBits) + header.base * abi::kEachByte;
        put(&high[i + 4 * second], in_body | abi::split_nibbles(more, second, abi::kTailBits));
      }
    }
    high[header.patched % group.span] = std::byte{header.high_byte};
    for (uint32_t i = 0; i < group.span; ++i) {
      bits[2 * (first + i)] = low[i];
      bits[2 * (first + i) + 1] = high[i];
    }
  });
}

// Calls `visit` with the first byte of each run of an unpacked vector, and where the pool has it.
void for_each_run(const Slot& slot, auto visit) {
  constexpr uint32_t kColumnBytes = 128;
  const abi::PoolLayout& layout = slot.layout;
  const uint32_t bytes = layout.vector_bytes(slot.side);
  const uint32_t start = layout.slot_offset(slot.position, 0, slot.side);
  const uint32_t column_stride = layout.slot_offset(0, kColumnBytes, slot.side);
  for (uint32_t byte = 0; byte < bytes; byte += kRunBytes)  // in a plain layout the XOR is an addition
    visit(byte, slot.first + (start ^ byte % kColumnBytes) + byte / kColumnBytes * column_stride);
}

}  // namespace

uint32_t Slot::write(const std::byte* bits) const {
  if (layout.packed) return pack(*this, bits);
  for_each_run(*this, [&](uint32_t byte, std::byte* run) { std::memcpy(run, bits + byte, kRunBytes); });
  return 0;
}

void Slot::read(std::byte* bits) const {
  if (layout.packed) return restore(*this, bits);
  for_each_run(*this, [&](uint32_t byte, const std::byte* run) { std::memcpy(bits + byte, run, kRunBytes); });
}

}  // namespace attnd::cpu
