// A row whose new tokens are a tree of drafts. Each sees the cached prefix, its ancestors and itself, and stands for
// the position that it would have in a row of those alone.
#pragma once

#include <bit>
#include <span>
#include <utility>

#include "attnd/kernels/abi/plan.h"
#include "attnd/kernels/abi/window.h"

namespace attnd::abi {

// A mask is made by walking up the tree, so a row that branches has at most this many tokens.
constexpr uint32_t kMostTreeTokens = 256;

// One word of a plan.
struct Node {
  int16_t parent;  // a token of the row, or -1 for the prefix
  uint16_t depth;  // its number of ancestors
};

constexpr bool is_parent_of(int32_t parent, uint32_t token) { return parent >= -1 && parent < int64_t{token}; }

// Otherwise it is an ordinary row.
constexpr bool branches(std::span<const int32_t> parents) {
  int32_t token = 0;
  while (token < std::ssize(parents) && parents[token] == token - 1) ++token;
  return token < std::ssize(parents);
}

// The row's parents must all pass that check.
constexpr Node node_of(const int32_t* parents, uint32_t token) {
  uint16_t depth = 0;
  for (int32_t above = parents[token]; above >= 0; above = parents[above]) ++depth;
  return {static_cast<int16_t>(parents[token]), depth};
}

// How far from its row's first position a token stands. `word` reads the plan's 32-bit words.
constexpr uint32_t depth_of(const Item& item, uint32_t token, auto word) {
  return item.is_tree() ? std::bit_cast<Node>(word(item.nodes + token)).depth : token;
}

// Goes from a token of a tree to its parent, and returns the token's position in the cache, or kNone if it stands
// before `first_seen`. A token of -1 stays so, and gives kNone too.
constexpr uint32_t climb(const Item& item, int32_t& token, uint32_t first_seen, auto word) {
  if (token < 0) return kNone;
  const auto node = std::bit_cast<Node>(word(item.nodes + token));
  const uint32_t position = item.position + std::exchange(token, node.parent);
  return item.position + node.depth >= first_seen ? position : kNone;
}

}  // namespace attnd::abi
