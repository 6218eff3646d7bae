// The sums are in doubles, which no shape overflows.
#include "attnd/server/admission/cost.h"

#include <algorithm>
#include <bit>

#include "attnd/runtime/validate.h"

namespace attnd::server {
namespace {

constexpr double kBytesForPage = 16;   // in the step's shape, and in its plans as they grow
constexpr double kBytesForItem = 256;  // likewise, with the pieces that it is cut into
constexpr double kLeastStagingBytes = 1 << 16;
constexpr double kNanosecondsForTable = 200;
constexpr double kNanosecondsForEntry = 2;
constexpr double kMostBytes = 0x1p50;
constexpr double kMostNanoseconds = 1e13;

// What a backend does in a nanosecond.
struct Speed {
  double cache_bytes;
  double flops;
  double tensor_bytes;
  double steps;
};

Speed speed_of(const Description& engine) {
  const double threads = engine.blocks;
  return engine.backend == "cuda" ? Speed{3000, 600e3, 25, 1 / 4e3} : Speed{4 * threads, 20 * threads, 4, 1 / 10e3};
}

struct Amounts {
  double tensor_bytes = 0;
  double staged_bytes = 0;
  double items = 0;
  double pages = 0;
  double cache_bytes = 0;
  double flops = 0;

  void add(const std::optional<Tensor>& tensor, bool is_staged) {
    const auto bytes = static_cast<double>(bytes_of(tensor));
    tensor_bytes += bytes;
    if (tensor && is_staged) staged_bytes += bytes + 127;
  }

  void add(const Outputs& outputs, bool is_staged) {
    for (const auto* tensor : {&outputs.out, &outputs.k_rd, &outputs.v_rd, &outputs.lse}) add(*tensor, is_staged);
  }

  // Staging blocks are powers of two.
  Cost cost(const Description& engine) const {
    const auto whole = [](double bytes) { return static_cast<uint64_t>(std::min(bytes, kMostBytes)); };
    const uint64_t staging = staged_bytes == 0 ? 0 : std::bit_ceil(whole(std::max(staged_bytes, kLeastStagingBytes)));
    const Speed speed = speed_of(engine);
    const double time = 1 / speed.steps + std::max({cache_bytes / speed.cache_bytes, flops / speed.flops,
                                                    tensor_bytes / speed.tensor_bytes});
    return {staging + whole(pages * kBytesForPage + (items + engine.blocks) * kBytesForItem),
            std::chrono::nanoseconds(static_cast<int64_t>(std::min(time, kMostNanoseconds)))};
  }
};

}  // namespace

Cost cost_of(const Step& step, const Description& engine) {
  const CacheConfig& cache = engine.cache;
  Amounts amounts;
  for (const auto* tensor : {&step.q, &step.k, &step.v}) {
    amounts.add(*tensor, *tensor && (*tensor)->memory == Memory::kHost);
  }
  if (step.q || step.k) amounts.add(outputs_of(step, cache), !step.destinations);

  const LayerConfig layer = cache.layer(std::min(step.layer, cache.layers - 1));
  const double stored_dims = layer.head_dim + (layer.latent ? 0 : layer.v_dim);
  double window = UINT32_MAX;
  for (const uint32_t limit : {step.options.window, layer.window, layer.chunk}) {
    if (limit != 0) window = std::min<double>(window, limit);
  }
  for (const Row& row : step.rows) {
    if (row.tokens == 0) continue;
    const double tokens = row.tokens;
    const double earlier = step.q ? std::min<double>(row.position, window) : 0;
    amounts.items += layer.kv_heads;
    amounts.pages += (earlier + tokens) / cache.page_size + 2;
    if (!step.q) continue;
    amounts.cache_bytes += (earlier + tokens) * layer.kv_heads * stored_dims * size_of(cache.dtype);
    amounts.flops +=
        2 * tokens * std::min(earlier + tokens / 2, window) * step.q->shape[1] * (layer.head_dim + layer.v_dim);
  }
  return amounts.cost(engine);
}

Cost cost_of(const CacheRead& read, const Description& engine) {
  Amounts amounts{.pages = static_cast<double>(read.tokens) / engine.cache.page_size + 2};
  amounts.add(outputs_of(read, engine.cache), true);
  return amounts.cost(engine);
}

std::chrono::nanoseconds time_for_tables(std::span<const uint32_t> lengths, uint64_t times, const Description& engine) {
  double time = 0;
  for (const double length : lengths)
    time += kNanosecondsForTable + kNanosecondsForEntry * length / engine.cache.page_size;
  time *= static_cast<double>(times) * static_cast<double>(std::max<size_t>(engine.groups.size(), 1));
  return std::chrono::nanoseconds(static_cast<int64_t>(std::min(time, kMostNanoseconds)));
}

}  // namespace attnd::server
