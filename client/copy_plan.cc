#include "attnd/client/copy_plan.h"

#include <grpcpp/support/status_code_enum.h>

#include <algorithm>
#include <tuple>

namespace attnd::client {
namespace {

uint32_t heads_of(const std::vector<Session>& shards, uint32_t layer) {
  uint32_t heads = 0;
  for (const Session& shard : shards) heads += shard.layers()[layer].kv_heads();
  return heads;
}

auto head_of(const v1::LayerGroup& group) {
  return std::tuple(group.head_dim(), group.v_dim(), group.window(), group.chunk(), group.latent());
}

}  // namespace

// An append takes pages in every group whose table reaches its position. So the windows are moved up first, the
// furthest first, and all layers then advance together: the copy never holds much that the original does not.
std::vector<Piece> missing_pieces(const v1::Sequence& sequence, std::span<const uint32_t> copied, const Layers& layers,
                                  uint32_t most_tokens) {
  std::vector<Piece> pieces;
  for (const v1::LayerGroup& group : layers.groups()) {
    const uint32_t first = sequence.firsts().empty() ? 0 : sequence.firsts(static_cast<int>(group.layers(0)));
    std::optional<Piece> skip;
    for (const uint32_t layer : group.layers()) {
      const uint32_t length = sequence.lengths(static_cast<int>(layer));
      // The short piece comes first. A window keeps what the last one saw, which is how far the copy can be rewound.
      for (uint32_t at = std::max(first, copied[layer]); at < length; at += pieces.back().tokens) {
        const uint32_t rest = length - at;
        pieces.push_back({layer, at, frees_pages(group) ? (rest - 1) % most_tokens + 1 : std::min(rest, most_tokens)});
        if (at > copied[layer] && at == first && !(skip && skip->tokens > 0)) {
          pieces.back().skips = true;
          skip = pieces.back();
        }
      }
      if (!skip && copied[layer] < first) skip = Piece{layer, first, 0, true};
    }
    if (skip && skip->tokens == 0) pieces.push_back(*skip);
  }
  std::ranges::sort(pieces, {}, [](const Piece& piece) {
    return std::pair(piece.skips ? -int64_t{piece.position} : int64_t{piece.position}, piece.layer);
  });
  return pieces;
}

void check_alike(const std::vector<Session>& sources, const std::vector<Session>& targets) {
  const Layers& layers = sources.front().layers();
  for (const Session& target : targets) {
    const auto require = [&](bool holds, uint32_t layer, const std::string& cause) {
      if (holds) return;
      throw Refused(grpc::INVALID_ARGUMENT, "malformed",
                    "layer " + std::to_string(layer) + " cannot be copied: " + cause, target.client().address());
    };
    require(target.layers().size() == layers.size(), std::min(target.layers().size(), layers.size()),
            "only one end has it");
    for (uint32_t layer = 0; layer < layers.size(); ++layer) {
      const v1::LayerGroup& own = target.layers()[layer];
      require(head_of(own) == head_of(layers[layer]), layer, "its head dim, v_dim, window, chunk or latent differs");
      require(
          !frees_pages(own) || sources.front().daemon().cache().page_size() % target.daemon().cache().page_size() == 0,
          layer, "it has a window, so the target's pages must be no larger than the source's");
    }
  }
  for (uint32_t layer = 0; layer < layers.size(); ++layer) {
    const auto is_whole = [&](const Session& shard) {
      return layers[layer].latent() && shard.layers()[layer].kv_heads() == layers[layer].kv_heads();
    };
    const uint32_t from = heads_of(sources, layer);
    const uint32_t to = heads_of(targets, layer);
    if (from == to || (std::ranges::all_of(sources, is_whole) && std::ranges::all_of(targets, is_whole))) continue;
    throw Refused(grpc::INVALID_ARGUMENT, "malformed",
                  "layer " + std::to_string(layer) + " cannot be copied: its shards have " + std::to_string(from) +
                      " K/V heads in all at the source, but " + std::to_string(to) + " at the target",
                  targets.front().client().address());
  }
}

}  // namespace attnd::client
