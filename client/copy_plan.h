// What a copy of a sequence still lacks, in the order in which to append it.
#pragma once

#include <span>

#include "attnd/client/client.h"

namespace attnd::client {

// Consecutive tokens of one layer.
struct Piece {
  uint32_t layer;
  uint32_t position;
  uint32_t tokens;     // 0 only if it skips
  bool skips = false;  // as in Row
};

// `copied` is by layer: the length of the copy.
std::vector<Piece> missing_pieces(const v1::Sequence& sequence, std::span<const uint32_t> copied, const Layers& layers,
                                  uint32_t most_tokens);

// Throws Refused unless the targets can hold what the sources do.
void check_alike(const std::vector<Session>& sources, const std::vector<Session>& targets);

}  // namespace attnd::client
