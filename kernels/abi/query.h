// Where an item's queries are in the step's tensors.
#pragma once

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/tree.h"

namespace attnd::abi {

struct Query {
  uint32_t rope_offset;  // from the item's rope_position
  uint32_t head;         // query head
  uint32_t index;        // in q, out and lse, which are [token][query head]
};

// `word` reads the plan's 32-bit words.
template <typename Word>
constexpr Query locate(const Item& item, uint32_t query_of_item, uint32_t group, uint32_t kv_heads, Word word) {
  const uint32_t query = item.first_query + query_of_item;
  const uint32_t token = query / group;
  const uint32_t head = item.head * group + (query - token * group);
  const uint32_t at = item.members + 2 * token;
  const Member member =
      item.is_shared() ? Member{word(at), word(at + 1)} : Member{item.token + token, depth_of(item, token, word)};
  return {member.rope_position, head, member.token * kv_heads * group + head};
}

// A shared item's positions were chosen inside every member's window, and its own `position` is no member's.
constexpr Window window_of(const Item& item, const StepArgs& step) { return item.is_shared() ? Window{} : step.window; }

}  // namespace attnd::abi
