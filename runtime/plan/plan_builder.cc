#include "attnd/runtime/plan/plan_builder.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/command.h"

namespace attnd {

using abi::Item;
using abi::Op;

// Leaves room in the arena for one more row's or prefix tree's pages, which may take half of it.
constexpr size_t kPlanBytes = abi::kArenaBytes / 4;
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
}

Item PlanBuilder::in_row(Item item, const RowShape& row) {
  const TableRange& table = row.table;
  const TableRange* last = plan_.tables.empty() ? nullptr : &plan_.tables.back();
  // Two ranges of one shape that meet become one, or each would take the other's place in the arena.
  if (last != nullptr && last->id == table.id && last->first <= table.first && table.first <= last->end() &&
      last->pages.data() + (table.first - last->first) == table.pages.data()) {
    plan_.table_room -= room_for(*last);
    plan_.tables.back().pages = {last->pages.data(), std::max(last->end(), table.end()) - last->first};
  } else {
    plan_.tables.push_back(table);
  }
  plan_.table_room += room_for(plan_.tables.back());
  item.table = plan_.tables.size() - 1;
  item.position = row.position;
  item.rope_position = row.rope_position;
  item.token = row.token;
  return item;
}

uint32_t PlanBuilder::table_for(PageCopy copy) {
  plan_.touches_every_layer = true;
  plan_.words.insert(plan_.words.end(), {copy.from, copy.to});
  return plan_.words.size() - 2;
}

uint32_t PlanBuilder::table_for(std::span<const RowShape* const> rows) {
  const uint32_t first = plan_.words.size();
  for (const RowShape* row : rows) {
    for (uint32_t i = 0; i < row->tokens; ++i)
      plan_.words.insert(plan_.words.end(), {row->token + i, row->rope_position + i});
  }
  return first;
}

void PlanBuilder::add(uint32_t block, const Item& item) {
  plan_.tiles += 1 + (item.end - item.begin) / geometry_.tile_tokens;
  if (item.op == Op::kAttend) plan_.attended += item.end - item.begin;
  plan_.attends |= item.op == Op::kAttend;
  plan_.appends |= item.op == Op::kAppend || item.appends;
  if (is_idle(block)) {
    plan_.items[block] = item;
    return;
  }
  const uint32_t index = plan_.items.size();
  plan_.items[std::exchange(last_items_[block], index)].next = index;
  plan_.items.push_back(item);
}

// Their scratch is a table, with a column for each query and a line for each of its pieces.
void PlanBuilder::join(std::span<Part> parts) {
  if (parts.size() == 1 && parts[0].pieces.size() == 1) return;
  const Item& all = parts[0].item;
  std::array<uint32_t, abi::kWideQueries> counts = {};
  const auto lines = std::span(counts).first(all.queries);
  for (Part& part : parts) {
    part.item.stride = all.queries;
    part.item.partial = partials_ + lines[part.column] * all.queries + part.column;
    for (uint32_t& count : lines.subspan(part.column, part.item.queries)) count += part.pieces.size();
  }

  for (uint32_t column = 0; column < all.queries; ++column) {
    if (column == 0 || lines[column] != lines[column - 1]) {
      Item& merge = merges_.emplace_back(all);
      merge.op = Op::kMerge;
      merge.appends = false;
      merge.begin = merge.end = merge.queries = 0;
      merge.first_query += column;
      merge.partial += column;
      merge.pieces = lines[column];
    }
    ++merges_.back().queries;
  }
  partials_ += std::ranges::max(lines) * all.queries;
}

void PlanBuilder::add(const Part& part) {
  Item whole = part.item;
  for (const Piece& piece : part.pieces) {
    Item item = whole;
    item.begin = piece.begin;
    item.end = piece.end;
    item.appends = whole.appends && piece.end > whole.position;
    add(piece.block, item);
    whole.partial += whole.stride;
  }
}

bool PlanBuilder::is_full(size_t items_to_come) const {
  return plan_.bytes() + items_to_come * sizeof(Item) >= kPlanBytes;
}

// Merging is spread over all blocks, starting from the last, which tend to have had the least to do.
void PlanBuilder::add_merges() {
  uint32_t queries = 0;
  for (const Item& merge : merges_) queries += merge.queries;
  const uint32_t share = round_up(divide_up(queries, geometry_.blocks), kMergeQueries);

  uint32_t assigned = 0;
  for (const Item& whole : merges_) {
    for (uint32_t first = 0; first < whole.queries; first += share) {
      Item merge = whole;
      merge.first_query += first;
      merge.queries = std::min(share, whole.queries - first);
      merge.partial += first;
      add(geometry_.blocks - 1 - assigned++ % geometry_.blocks, merge);
    }
  }
}

void PlanBuilder::finish() {
  if (plan_.tiles == 0) return;
  add_merges();
  const uint32_t item_words = plan_.items.size() * sizeof(Item) / sizeof(uint32_t);
  for (Item& item : plan_.items) {
    if (item.op == Op::kCopyPage) item.table += item_words;
    if (item.is_shared()) item.members += item_words;
  }
  finished_.push_back(std::move(plan_));
  start();
}

}  // namespace attnd
