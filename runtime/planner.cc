#include "attnd/runtime/planner.h"

#include <algorithm>
#include <queue>

#include "attnd/runtime/plan_builder.h"
#include "attnd/runtime/rounding.h"

namespace attnd {
namespace {

using abi::Item;
using abi::Op;
using Piece = PlanBuilder::Piece;

// An attend item costs its tiles, and a little for its q and its output.
constexpr uint64_t kTileCost = 8;
constexpr uint64_t kItemCost = 1;
// A block may go this far over its share to keep an item whole, since a merge would take as long.
constexpr uint64_t kCutCost = 2 * kTileCost + kItemCost;
// With batch invariance, rows are cut whether or not the step needs it, so pieces are long enough to hide their merges.
constexpr uint32_t kInvariantPieceTiles = 8;
// An append, a read or a page copy is cut no finer than this.
constexpr uint64_t kLeastTransferBytes = 4096;
constexpr uint64_t kMostTransferBytes = 1 << 20;

// The tiles that an item's positions touch.
struct Tiles {
  Tiles(const Item& item, const abi::Geometry& geometry)
      : item(item), size(geometry.tile_tokens), first(item.begin / size), count(divide_up(item.end, size) - first) {}

  uint64_t cost() const { return count * kTileCost + kItemCost; }

  Piece piece(uint32_t block, uint32_t from, uint32_t to) const {
    return {block, std::max(item.begin, (first + from) * size), std::min(item.end, (first + to) * size)};
  }

  const Item& item;
  uint32_t size;
  uint32_t first;
  uint32_t count;
};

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

// Gives every block the same share. Items are dealt whole, in order, while they fit: that needs no merge, and blocks
// that read the same head do so at the same time, out of L2. The rest are poured into what room is left.
void balance(std::span<const Item> items, const abi::Geometry& geometry, PlanBuilder& builder) {
  uint64_t total = geometry.blocks * kItemCost;  // each cut makes one more item
  for (const Item& item : items) total += Tiles(item, geometry).cost();
  const uint64_t share = divide_up(total, geometry.blocks);

  Loads dealt(geometry.blocks);
  std::vector<Tiles> rest;
  for (const Item& item : items) {
    const Tiles tiles(item, geometry);
    if (dealt.least() + tiles.cost() <= share + kCutCost) {
      builder.add(dealt.give_to_least(tiles.cost()), item);
    } else {
      rest.push_back(tiles);
    }
  }

  std::vector<uint64_t> loads = dealt.by_block();
  std::vector<Piece> pieces;
  uint32_t block = 0;
  for (const Tiles& tiles : rest) {
    pieces.clear();
    for (uint32_t from = 0; from < tiles.count;) {
      while (block + 1 < geometry.blocks && loads[block] + kItemCost >= share) ++block;
      const bool is_last = block + 1 == geometry.blocks;
      const uint64_t room = is_last ? tiles.count : divide_up(share - loads[block] - kItemCost, kTileCost);
      const uint32_t taken = std::min<uint64_t>(room, tiles.count - from);
      pieces.push_back(tiles.piece(block, from, from + taken));
      loads[block] += taken * kTileCost + kItemCost;
      from += taken;
    }
    builder.add_split(tiles.item, pieces);
  }
}

// Calls `visit` with each attend item, uncut, its row, and how many items that row has.
template <typename Visit>
void for_each_attend_item(std::span<const StepShape* const> steps, uint32_t kv_heads, Visit visit) {
  for (size_t step = 0; step < steps.size(); ++step) {
    const Work& work = steps[step]->work;
    for (const RowShape& row : steps[step]->rows) {
      const uint32_t queries = row.tokens * work.group;
      const uint32_t slices = divide_up(queries, abi::kWideQueries);
      for (uint32_t head = 0; head < kv_heads; ++head) {
        for (uint32_t slice = slices; slice-- > 0;) {  // the longest first
          Item item{.op = Op::kAttend, .appends = steps[step]->appends_inline, .step = static_cast<uint8_t>(step)};
          item.head = head;
          item.first_query = slice * abi::kWideQueries;
          item.queries = std::min(abi::kWideQueries, queries - item.first_query);
          item.begin = work.first_seen(row.position + item.first_query / work.group);
          item.end = row.position + divide_up(item.first_query + item.queries, work.group);
          visit(item, row, slices * kv_heads);
        }
      }
    }
  }
}

void plan_balanced(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  std::vector<Item> items;
  const auto finish = [&] {
    if (!items.empty()) balance(items, config.geometry, builder);
    builder.finish();
    items.clear();
  };
  for_each_attend_item(steps, config.layout.kv_heads, [&](const Item& item, const RowShape& row, uint32_t /*items*/) {
    if (builder.is_full(items.size())) finish();
    items.push_back(builder.in_row(item, row));
  });
  finish();
}

// Cuts that depend on the row alone, and merges in a fixed order, give a row the same bits in any company.
void plan_invariant(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  const uint32_t blocks = config.geometry.blocks;
  Loads loads(blocks);
  std::vector<Piece> pieces;
  for_each_attend_item(steps, config.layout.kv_heads, [&](const Item& item, const RowShape& row, uint32_t row_items) {
    const Tiles tiles(item, config.geometry);
    const uint64_t count = std::max(1U, std::min(blocks / row_items, tiles.count / kInvariantPieceTiles));
    if (builder.is_full() || !builder.has_scratch_for(item, count)) {
      builder.finish();
      loads = Loads(blocks);
    }
    pieces.clear();
    for (uint64_t i = 0; i < count; ++i) {
      const uint32_t from = tiles.count * i / count;
      const uint32_t to = tiles.count * (i + 1) / count;
      pieces.push_back(tiles.piece(loads.give_to_least((to - from) * kTileCost + kItemCost), from, to));
    }
    builder.add_split(builder.in_row(item, row), pieces);
  });
  builder.finish();
}

// How many things of `bytes` each go in one item, so that `count` of them give a block's two warpgroups one each.
uint32_t transfer_share(uint64_t count, uint64_t bytes, const abi::Geometry& geometry) {
  return std::clamp(divide_up(count, 2 * geometry.blocks), divide_up(kLeastTransferBytes, bytes),
                    divide_up(kMostTransferBytes, bytes));
}

// The appends that cannot be inline, and the reads.
void plan_transfers(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  const uint64_t token_bytes = config.layout.page_bytes() >> config.layout.page_shift;
  uint32_t dealt = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    const StepShape& shape = *steps[step];
    if (shape.rows.empty() || (shape.work.appends ? shape.appends_inline : shape.work.group > 0)) continue;
    const uint32_t share = transfer_share(shape.tokens(), token_bytes, config.geometry);
    for (const RowShape& whole : shape.rows) {
      const RowShape row = whole.new_tokens_only(shape.work, config.layout.page_size());
      const uint32_t end = row.position + row.tokens;
      for (uint32_t begin = row.position; begin < end; begin += share) {
        if (builder.is_full()) builder.finish();
        Item item{.op = shape.work.appends ? Op::kAppend : Op::kRead, .step = static_cast<uint8_t>(step)};
        item.begin = begin;
        item.end = std::min(end, begin + share);
        builder.add(dealt++ % config.geometry.blocks, builder.in_row(item, row));
      }
    }
  }
  builder.finish();
}

}  // namespace

std::vector<Plan> plan_steps(std::span<const StepShape* const> steps, const PlannerConfig& config) {
  std::vector<Plan> plans;
  PlanBuilder builder(config.geometry, plans);
  plan_transfers(steps, config, builder);
  (config.batch_invariant ? plan_invariant : plan_balanced)(steps, config, builder);
  return plans;
}

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config) {
  const uint32_t layers = config.layout.layers;
  const uint32_t share = transfer_share(copies.size() * layers, config.layout.page_bytes(), config.geometry);
  std::vector<Plan> plans;
  PlanBuilder builder(config.geometry, plans);
  uint32_t dealt = 0;
  for (const PageCopy copy : copies) {
    if (builder.is_full()) builder.finish();
    Item item{.op = Op::kCopyPage, .table = builder.table_for(copy)};
    for (item.begin = 0; item.begin < layers; item.begin = item.end) {
      item.end = std::min(layers, item.begin + share);
      builder.add(dealt++ % config.geometry.blocks, item);
    }
  }
  builder.finish();
  return plans;
}

}  // namespace attnd
