#include "attnd/runtime/plan_builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "attnd/kernels/abi/command.h"
#include "attnd/runtime/rounding.h"

namespace attnd {

using abi::Item;
using abi::Op;

// Leaves room in the arena for one more row's pages, which may take half of it.
constexpr size_t kPlanBytes = abi::kArenaBytes / 4;
// From this many blocks that start on the same q at once, staging it beats each reading it across PCIe.
constexpr ptrdiff_t kReadersToStage = 2;
// A merge item has a query for each of a warpgroup's warps, or more.
constexpr uint32_t kMergeQueries = 4;

PlanBuilder::PlanBuilder(abi::Geometry geometry, std::vector<Plan>& finished)
    : geometry_(geometry), finished_(finished), last_items_(geometry.blocks) {
  start();
}

void PlanBuilder::start() {
  plan_ = {.items = std::vector<Item>(geometry_.blocks)};
  std::iota(last_items_.begin(), last_items_.end(), 0);
  merges_.clear();
  partials_ = 0;
  staged_queries_ = 0;
  last_pages_ = nullptr;
}

Item PlanBuilder::in_row(Item item, const RowShape& row) {
  if (std::exchange(last_pages_, row.pages.data()) != row.pages.data()) {
    last_table_ = plan_.pages.size() - row.first_entry;
    plan_.pages.insert(plan_.pages.end(), row.pages.begin(), row.pages.end());
  }
  item.table = last_table_;
  item.position = row.position;
  item.rope_position = row.rope_position;
  item.token = row.token;
  return item;
}

uint32_t PlanBuilder::table_for(PageCopy copy) {
  plan_.touches_every_layer = true;
  plan_.pages.insert(plan_.pages.end(), {copy.from, copy.to});
  return plan_.pages.size() - 2;
}

void PlanBuilder::add(uint32_t block, const Item& item) {
  plan_.tiles += 1 + (item.end - item.begin) / geometry_.tile_tokens;
  if (is_idle(block)) {
    plan_.items[block] = item;
    return;
  }
  const uint32_t index = plan_.items.size();
  plan_.items[std::exchange(last_items_[block], index)].next = index;
  plan_.items.push_back(item);
}

void PlanBuilder::add_split(Item whole, std::span<const Piece> pieces) {
  if (pieces.size() == 1) return add(pieces[0].block, whole);

  Item merge = whole;
  merge.op = Op::kMerge;
  merge.appends = false;
  merge.begin = merge.end = 0;
  merge.partial = partials_;
  merge.pieces = pieces.size();
  merge.stride = whole.queries;
  merges_.push_back(merge);

  // The piece that stages q comes first in its block, so the others never wait for it behind other work.
  const auto starts_a_block = [&](const Piece& piece) { return is_idle(piece.block); };
  const Piece* stager = nullptr;
  if (std::ranges::count_if(pieces, starts_a_block) >= kReadersToStage) {
    stager = &*std::ranges::find_if(pieces, starts_a_block);
    whole.staged_q = std::exchange(staged_queries_, staged_queries_ + whole.queries);
  }
  for (const Piece& piece : pieces) {
    Item item = whole;
    item.begin = piece.begin;
    item.end = piece.end;
    item.appends = whole.appends && piece.end > whole.position;
    item.stages_q = &piece == stager;
    item.partial = std::exchange(partials_, partials_ + whole.queries);
    add(piece.block, item);
  }
}

bool PlanBuilder::is_full(size_t items_to_come) const {
  return plan_.bytes() + items_to_come * sizeof(Item) >= kPlanBytes;
}

bool PlanBuilder::has_scratch_for(const Item& whole, size_t pieces) const {
  return pieces == 1 || partials_ + pieces * whole.queries <= geometry_.partials();
}

// Merging is spread over all blocks, starting from the last, which tend to have had the least to do.
void PlanBuilder::add_merges() {
  uint32_t queries = 0;
  for (const Item& merge : merges_) queries += merge.queries;
  const uint32_t share = round_up(divide_up(queries, geometry_.blocks), kMergeQueries);

  uint32_t dealt = 0;
  for (const Item& whole : merges_) {
    for (uint32_t first = 0; first < whole.queries;) {
      const uint32_t flagged = first / abi::kNarrowQueries * abi::kNarrowQueries;
      Item merge = whole;
      merge.first_query += first;
      merge.queries = std::min({share, whole.queries - first, flagged + abi::kNarrowQueries - first});
      merge.partial += first;
      merge.ready = whole.partial + flagged;
      add(geometry_.blocks - 1 - dealt++ % geometry_.blocks, merge);
      first += merge.queries;
    }
  }
}

void PlanBuilder::finish() {
  if (plan_.tiles == 0) return;
  add_merges();
  for (Item& item : plan_.items) item.table += plan_.items.size() * sizeof(Item) / sizeof(PageId);
  finished_.push_back(std::move(plan_));
  start();
}

}  // namespace attnd
