#include "attnd/runtime/plan/plan_builder.h"

#include <numeric>
#include <utility>

namespace attnd {

using abi::Item;
using abi::Op;

PlanBuilder::PlanBuilder(const PlannerConfig& config, std::vector<Plan>& finished)
    : geometry_(config.geometry), layer_group_(config.layer_group), finished_(finished), last_items_(geometry_.blocks) {
  start();
}

void PlanBuilder::start() {
  plan_ = {.items = std::vector<Item>(geometry_.blocks), .layer_group = layer_group_};
  std::iota(last_items_.begin(), last_items_.end(), 0);
}

uint32_t PlanBuilder::add_table(const TableRange& table) {
  plan_.tables.push_back(table);
  plan_.table_room += room_for(table);
  return plan_.tables.size() - 1;
}

uint32_t PlanBuilder::add_words(std::span<const std::byte> words) {
  const uint32_t first = plan_.words.size();
  plan_.words.resize(first + words.size() / sizeof(uint32_t));
  std::ranges::copy(words, std::as_writable_bytes(std::span(plan_.words).subspan(first)).begin());
  return first;
}

void PlanBuilder::add(uint32_t block, Item item) {
  plan_.tiles += 1 + (item.end - item.begin) / geometry_.tile_tokens;
  if (item.op == Op::kAttend) plan_.attended += item.end - item.begin;
  plan_.attends |= item.op == Op::kAttend;
  plan_.appends |= item.op == Op::kAppend || item.appends;
  plan_.touches_every_layer |= item.copies();
  item.next = abi::kNone;
  if (plan_.items[block].op == Op::kNothing) {
    plan_.items[block] = item;
    return;
  }
  const uint32_t index = plan_.items.size();
  plan_.items[std::exchange(last_items_[block], index)].next = index;
  plan_.items.push_back(item);
}

void PlanBuilder::finish() {
  if (plan_.tiles == 0) return;
  const uint32_t item_words = plan_.items.size() * sizeof(Item) / sizeof(uint32_t);
  for (Item& item : plan_.items) {
    if (item.copies()) item.table += item_words;
    if (item.is_shared()) item.members += item_words;
    if (item.is_tree()) item.nodes += item_words;
  }
  finished_.push_back(std::move(plan_));
  start();
}

}  // namespace attnd
