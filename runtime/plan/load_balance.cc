#include "attnd/runtime/plan/load_balance.h"

#include <algorithm>
#include <queue>

namespace attnd {
namespace {

// An attend item costs its tiles, and a little for its q and its output.
constexpr uint64_t kTileCost = 8;
constexpr uint64_t kItemCost = 1;
// A block may go this far over its share to keep an item whole, since a merge would take as long.
constexpr uint64_t kCutCost = 2 * kTileCost + kItemCost;

uint64_t tile_cost(const abi::Item& item, const abi::Geometry& geometry) {
  return kTileCost * divide_up(item.queries, geometry.hidden_queries);
}

uint64_t cost_of(const abi::Item& item, uint32_t begin, uint32_t end, const abi::Geometry& geometry) {
  return KvSplit(begin, end, geometry.tile_tokens).tiles() * tile_cost(item, geometry) + kItemCost;
}

// How much each block has been given, for finding the one with the least.
class Loads {
 public:
  explicit Loads(uint32_t blocks) : by_block_(blocks) {
    for (uint32_t block = 0; block < blocks; ++block) heap_.emplace(0, block);
  }

  uint64_t least() const { return heap_.top().first; }
  const std::vector<uint64_t>& by_block() const { return by_block_; }

  // Returns the block.
  uint32_t give_to_least(uint64_t cost) {
    const uint32_t block = heap_.top().second;
    heap_.pop();
    heap_.emplace(by_block_[block] += cost, block);
    return block;
  }

 private:
  using Load = std::pair<uint64_t, uint32_t>;
  std::vector<uint64_t> by_block_;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> heap_;
};

}  // namespace

// Items are assigned whole, in order, while they fit: that needs no merge, and blocks that read the same head do so at
// the same time, out of L2. The rest are poured into what room is left.
std::vector<Piece> assign_evenly(std::span<Part> parts, const abi::Geometry& geometry) {
  std::vector<Piece> pieces;
  pieces.reserve(parts.size() + geometry.blocks);  // so that the spans stay good
  uint64_t total = geometry.blocks * kItemCost;    // each cut makes one more item
  for (const Part& part : parts) total += cost_of(part.item, part.item.begin, part.item.end, geometry);
  const uint64_t share = divide_up(total, geometry.blocks);

  Loads assigned(geometry.blocks);
  for (Part& part : parts) {
    const abi::Item& item = part.item;
    const uint64_t cost = cost_of(item, item.begin, item.end, geometry);
    if (assigned.least() + cost > share + kCutCost) continue;
    pieces.push_back({assigned.give_to_least(cost), item.begin, item.end});
    part.pieces = std::span(pieces).last(1);
  }

  std::vector<uint64_t> loads = assigned.by_block();
  uint32_t block = 0;
  for (Part& part : parts) {
    if (!part.pieces.empty()) continue;
    const KvSplit tiles(part.item.begin, part.item.end, geometry.tile_tokens);
    const uint64_t cost = tile_cost(part.item, geometry);
    const size_t first = pieces.size();
    for (uint32_t from = 0; from < tiles.tiles();) {
      while (block + 1 < geometry.blocks && loads[block] + kItemCost >= share) ++block;
      const bool is_last = block + 1 == geometry.blocks;
      const uint64_t room = is_last ? tiles.tiles() : divide_up(share - loads[block] - kItemCost, cost);
      const uint32_t taken = std::min<uint64_t>(room, tiles.tiles() - from);
      pieces.push_back({block, tiles.start_of(from), tiles.start_of(from + taken)});
      loads[block] += taken * cost + kItemCost;
      from += taken;
    }
    part.pieces = std::span(pieces).subspan(first);
  }
  return pieces;
}

std::vector<Piece> assign_every_piece(std::span<Part> parts, const abi::Geometry& geometry) {
  size_t count = 0;
  for (const Part& part : parts) count += part.most_pieces();
  std::vector<Piece> pieces;
  pieces.reserve(count);  // so that the spans stay good

  Loads loads(geometry.blocks);
  for (Part& part : parts) {
    const size_t first = pieces.size();
    for (uint32_t cut = part.first_cut(); part.split.start_of(cut) < part.item.end; ++cut) {
      const uint32_t begin = part.split.start_of(cut);
      const uint32_t end = part.split.start_of(cut + 1);
      pieces.push_back({loads.give_to_least(cost_of(part.item, begin, end, geometry)), begin, end});
    }
    part.pieces = std::span(pieces).subspan(first);
  }
  return pieces;
}

}  // namespace attnd
