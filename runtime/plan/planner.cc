#include "attnd/runtime/plan/planner.h"

#include <algorithm>

#include "attnd/common/rounding.h"
#include "attnd/runtime/plan/attention_plans.h"

namespace attnd {
namespace {

using abi::Item;
using abi::Op;

// An append, a read or a page copy is cut no finer than this.
constexpr uint64_t kLeastTransferBytes = 4096;
constexpr uint64_t kMostTransferBytes = 1 << 20;

// How many things of `bytes` each go in one item, so that `count` of them give a block's two warpgroups one each.
uint32_t transfer_share(uint64_t count, uint64_t bytes, const abi::Geometry& geometry) {
  return std::clamp(divide_up(count, 2 * geometry.blocks), divide_up(kLeastTransferBytes, bytes),
                    divide_up(kMostTransferBytes, bytes));
}

// The appends that cannot be inline, and the reads.
void plan_transfers(std::span<const StepShape* const> steps, const PlannerConfig& config, PlanBuilder& builder) {
  const uint64_t token_bytes = config.layout.page_bytes() >> config.layout.page_shift;
  uint32_t assigned = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    const StepShape& shape = *steps[step];
    if (shape.rows.empty() || (shape.work.appends ? shape.appends_inline : shape.work.group > 0)) continue;
    const uint32_t share = transfer_share(shape.tokens(), token_bytes, config.geometry);
    for (const RowShape& row : shape.rows) {
      if (builder.is_full()) builder.finish();
      Item item{.op = shape.work.appends ? Op::kAppend : Op::kRead,
                .step = static_cast<uint8_t>(step),
                .table = builder.add_table(row.new_tokens_only(shape.work, config.layout.page_size()).table),
                .position = row.position,
                .rope_position = row.rope_position,
                .token = row.token};
      if (row.is_tree)
        item.nodes = builder.add_words(std::as_bytes(std::span(shape.nodes).subspan(row.token, row.tokens)));
      const uint32_t end = row.position + row.tokens;
      for (item.begin = row.position; item.begin < end; item.begin = item.end) {
        item.end = std::min(end, item.begin + share);
        builder.add(assigned++ % config.geometry.blocks, item);
      }
    }
  }
  builder.finish();
}

// `item_of` takes an element and the builder, and gives an item for one layer that moves about `bytes`.
std::vector<Plan> plan_for_all_layers(auto elements, uint64_t bytes, const PlannerConfig& config, auto item_of) {
  const uint32_t layers = config.layout.layers;
  const uint32_t share = transfer_share(elements.size() * layers, bytes, config.geometry);
  std::vector<Plan> plans;
  PlanBuilder builder(config, plans);
  uint32_t assigned = 0;
  for (const auto& element : elements) {
    if (builder.is_full()) builder.finish();
    Item item = item_of(element, builder);
    for (item.begin = 0; item.begin < layers; item.begin = item.end) {
      item.end = std::min(layers, item.begin + share);
      builder.add(assigned++ % config.geometry.blocks, item);
    }
  }
  builder.finish();
  return plans;
}

}  // namespace

std::vector<Plan> plan_steps(std::span<const StepShape* const> steps, const PlannerConfig& config) {
  std::vector<Plan> plans;
  PlanBuilder builder(config, plans);
  plan_transfers(steps, config, builder);
  plan_attention(steps, config, builder);
  return plans;
}

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config) {
  return plan_for_all_layers(copies, config.layout.page_bytes(), config, [](const PageCopy& copy, PlanBuilder& to) {
    return Item{.op = Op::kCopyPage, .table = to.add_words(std::as_bytes(std::span(&copy, 1)))};
  });
}

std::vector<Plan> plan_copies(std::span<const std::vector<SlotCopy>> lists, const PlannerConfig& config) {
  const uint64_t token_bytes = config.layout.page_bytes() >> config.layout.page_shift;
  return plan_for_all_layers(lists, token_bytes, config, [](std::span<const SlotCopy> list, PlanBuilder& to) {
    return Item{
        .op = Op::kCopySlots, .table = to.add_words(std::as_bytes(list)), .pieces = static_cast<uint32_t>(list.size())};
  });
}

Plan plan_fence(const PlannerConfig& config) {
  return {.items = std::vector<Item>(config.geometry.blocks), .touches_every_layer = true};
}

}  // namespace attnd
