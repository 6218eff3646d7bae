#include "attnd/runtime/plan/planner.h"

#include <algorithm>
#include <array>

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
      const uint32_t end = row.position + row.tokens;
      for (item.begin = row.position; item.begin < end; item.begin = item.end) {
        item.end = std::min(end, item.begin + share);
        builder.add(assigned++ % config.geometry.blocks, item);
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
  plan_attention(steps, config, builder);
  return plans;
}

std::vector<Plan> plan_copies(std::span<const PageCopy> copies, const PlannerConfig& config) {
  const uint32_t layers = config.layout.layers;
  const uint32_t share = transfer_share(copies.size() * layers, config.layout.page_bytes(), config.geometry);
  std::vector<Plan> plans;
  PlanBuilder builder(config.geometry, plans);
  uint32_t assigned = 0;
  for (const PageCopy copy : copies) {
    if (builder.is_full()) builder.finish();
    Item item{.op = Op::kCopyPage, .table = builder.add_words(std::array{copy.from, copy.to})};
    for (item.begin = 0; item.begin < layers; item.begin = item.end) {
      item.end = std::min(layers, item.begin + share);
      builder.add(assigned++ % config.geometry.blocks, item);
    }
  }
  builder.finish();
  return plans;
}

}  // namespace attnd
