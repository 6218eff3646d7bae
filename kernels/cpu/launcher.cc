#include "attnd/kernels/cpu/launcher.h"

#include <future>
#include <vector>

#include "attnd/kernels/cpu/attention/attention.h"
#include "attnd/kernels/cpu/attention/cache.h"

namespace attnd::cpu {

abi::Geometry Launcher::geometry(const abi::PoolLayout& layout) {
  return {.blocks = usable_cores(), .tile_tokens = kTileTokens, .item_queries = layout.item_queries()};
}

Launcher::Launcher(const abi::PoolLayout& layout, uint32_t blocks, uint32_t partials)
    : layout_(layout),
      blocks_(blocks),
      partials_(sizeof(float) * partial_floats(layout.v_dim) * partials),
      workspaces_(sizeof(Workspace) * blocks) {}

void Launcher::run(const abi::PlanHeader& plan, const abi::Views& views, const abi::StepArgs& step,
                   abi::CacheFormat cache) {
  layout_ = layout_.in_format(cache.dtype, cache.packed);
  const auto* words = reinterpret_cast<const uint32_t*>(&plan);
  const auto* items = reinterpret_cast<const abi::Item*>(&plan + 1);

  const auto run_item = [&](abi::Item item, uint32_t block) {
    const bool touches_pages = item.op == abi::Op::kAttend || item.op == abi::Op::kAppend;
    if (touches_pages && words[plan.highest_pages + item.table] >= views.pages) abi::poison(item);
    item.appends = item.appends && step.k != nullptr;
    abi::StepArgs scaled = step;
    scaled.k_scale = views.scales[abi::kKey].of(item.head);
    scaled.v_scale = views.scales[abi::kValue].of(item.head);
    const Task task{item,  scaled,      layout_, nullptr,
                    words, views.sinks, &views,  plan.table + item.table * plan.table_stride};
    switch (item.op) {
      case abi::Op::kAppend: return append(task, {item.begin, item.end}, {0, layout_.kv_heads});
      case abi::Op::kAttend: return attend(task, partials_.at<float>(), workspaces_.at<Workspace>()[block]);
      case abi::Op::kMerge: return merge(task, partials_.at<float>());
      case abi::Op::kNothing: return;
      default: return fill(task, partials_.at<float>());
    }
  };
  const auto run_chain = [&](uint32_t block) {
    for (uint32_t index = block; index != abi::kNone; index = items[index].next) run_item(items[index], block);
  };

  const bool is_void = plan.tokens > views.tokens;
  const abi::Item nothing;
  const Task unplanned{nothing, step, layout_, nullptr, words, nullptr, &views};
  for (uint32_t index = is_void ? 0 : plan.tokens * views.out.heads; index < views.tokens * views.out.heads; ++index) {
    fill_output(unplanned, index, is_void ? std::numeric_limits<float>::quiet_NaN() : 0);
  }
  if (is_void) return;

  for (uint32_t i = 0; step.k != nullptr && i < plan.appends; ++i) run_item(items[plan.first_append + i], 0);
  std::vector<std::future<void>> others;
  for (uint32_t block = 1; block < blocks_; ++block) {
    if (items[block].op != abi::Op::kNothing) others.push_back(std::async(run_chain, block));
  }
  run_chain(0);
  for (std::future<void>& other : others) other.get();
  for (uint32_t i = 0; i < plan.merges; ++i) run_item(items[plan.first_merge + i], 0);
}

}  // namespace attnd::cpu
