#include "attnd/runtime/startup.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>

#include "attnd/runtime/cache/layer_groups.h"

namespace attnd {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestWait = 24h;  // far from overflowing in nanoseconds
constexpr uint64_t kDefaultCpuPoolBytes = uint64_t{1} << 30;
constexpr uint64_t kMostPages = uint64_t{1} << 31;
// The longest page table must fit in half of the arena.
constexpr uint64_t kMostTableEntries = abi::kArenaBytes / 2 / sizeof(uint32_t);

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw EngineError(fmt::format(message, std::forward<Args>(args)...));
}

void require_range(const char* name, uint64_t value, uint64_t most) {
  require(value >= 1 && value <= most, "{} is {}, but must be from 1 to {}", name, value, most);
}

void check_layer(const LayerConfig& layer, const EngineConfig& config, const std::string& prefix) {
  const CacheConfig& cache = config.cache;
  require_range((prefix + "kv_heads").c_str(), layer.kv_heads, config.limits.q_heads);
  if (const Objection objection = first_of(validate_layer(layer, /*multiple=*/4), validate_dtype(layer, cache.dtype)))
    throw EngineError(prefix + objection->message);
  require(!cache.packed || layout_of(layer, cache.page_size, cache.dtype, false).can_pack(),
          "{}the cache is {}, with heads of {} and pages of {}, but {}", prefix, name_of(cache.dtype), layer.head_dim,
          cache.page_size, abi::kPackingNeeds);
}

void check_settings(EngineConfig& config) {
  CacheConfig& cache = config.cache;
  if (!cache.by_layer.empty()) {
    cache.layers = std::min<size_t>(cache.by_layer.size(), UINT32_MAX);
    cache.kv_heads = cache.by_layer[0].kv_heads;
    cache.head_dim = cache.by_layer[0].head_dim;
  }
  require_range("layers", cache.layers, 4096);
  require(std::has_single_bit(cache.page_size) && cache.page_size <= 256,
          "page_size is {}, but must be a power of two up to 256", cache.page_size);
  require(cache.dtype == DType::kBF16 || cache.dtype == DType::kF16 || cache.dtype == DType::kFP8,
          "the cache's dtype is {}, but must be bf16, f16 or fp8", name_of(cache.dtype));
  require(cache.pages == 0 || cache.bytes == 0, "the cache's size is given both in pages and in bytes");

  const Limits& limits = config.limits;
  require_range("the limit on q_heads", limits.q_heads, 4096);
  if (cache.by_layer.empty()) check_layer({cache.kv_heads, cache.head_dim}, config, "");
  for (size_t i = 0; i < cache.by_layer.size(); ++i)
    check_layer(cache.by_layer[i], config, fmt::format("in layer {}, ", i));
  require_range("the limit on rows", limits.rows, 1 << 20);
  require_range("the limit on tokens", limits.tokens, (uint64_t{1} << 31) / limits.q_heads);
  require_range("the limit on context", limits.context, kMostTableEntries * cache.page_size);
  require_range("the limit on sequences", limits.sequences, 1 << 24);
  require_range("the limit on names", limits.names, 1 << 20);
  require_range("the limit on table_entries", limits.table_entries, uint64_t{1} << 40);
  require_range("the limit on message_bytes", limits.message_bytes, uint64_t{1} << 40);

  require(!config.gpu || config.backend != BackendChoice::kCpu, "gpu is given, but the backend is cpu");
  require(config.cpu_threads <= 1024, "cpu_threads is {}, but must be at most 1024", config.cpu_threads);
  require(!config.park_after || config.park_after->count() >= 0, "park_after must not be negative");
  require(config.park_after.value_or(0ns) <= kLongestWait, "park_after must be at most a day, or else none");
  require(config.stall_timeout > 0ms && config.stall_timeout <= kLongestWait,
          "stall_timeout is {} ms, but must be from 1 ms to a day", config.stall_timeout.count());
}

// `pages` counts those that every group can have at once.
void size_pool(CacheConfig& cache, const LayerGroups& groups, uint64_t default_bytes) {
  const uint64_t slab_bytes = groups.slab_bytes();
  const uint64_t most_slabs = kMostPages / (slab_bytes / groups.unit_bytes());
  uint64_t slabs = groups.slabs_for(cache.pages);
  if (cache.pages == 0) {
    const uint64_t bytes = cache.bytes > 0 ? cache.bytes : default_bytes;
    require(bytes / slab_bytes >= groups.slabs_for(1), "a cache of {} bytes is too small for one page, which takes {}",
            bytes, groups.slabs_for(1) * slab_bytes);
    slabs = std::min(bytes / slab_bytes, most_slabs);
  }
  require_range("pages", std::max(cache.pages, 1U), kMostPages);
  require(slabs <= most_slabs && slabs <= (uint64_t{1} << 50) / slab_bytes,
          "{} pages of {} bytes need more memory than there is", cache.pages, slab_bytes);
  cache.pages = highest_passing(kMostPages, [&](uint64_t pages) { return groups.slabs_for(pages) <= slabs; });
  cache.bytes = slabs * slab_bytes;
  require(cache.scheduler_pages <= cache.pages, "scheduler_pages is {}, but the cache has only {} pages",
          cache.scheduler_pages, cache.pages);
  require(cache.scheduler_pages == 0 || groups.size() == 1,
          "scheduler_pages is {}, but a scheduler has one table for all layers, and these differ",
          cache.scheduler_pages);

  require(cache.host_bytes == 0 || cache.host_bytes / slab_bytes >= groups.slabs_for(1),
          "a host tier of {} bytes is too small for one page, which takes {}", cache.host_bytes,
          groups.slabs_for(1) * slab_bytes);
  cache.host_bytes = std::min(cache.host_bytes / slab_bytes, most_slabs - 1) * slab_bytes;
}

}  // namespace

std::unique_ptr<Backend> start_backend(EngineConfig& config) try {
  check_settings(config);

  uint64_t default_bytes = kDefaultCpuPoolBytes;
  std::string why;
  if (config.gpu) config.backend = BackendChoice::kCuda;
  if (config.backend != BackendChoice::kCpu) {
    try {
      default_bytes = free_gpu_memory(config.gpu.value_or(0)) / 10 * 9;
      if (config.backend == BackendChoice::kAuto) why = "there is a usable GPU";
      config.backend = BackendChoice::kCuda;
    } catch (const std::runtime_error& error) {
      if (config.backend == BackendChoice::kCuda) throw;
      why = error.what();
      config.backend = BackendChoice::kCpu;
    }
  }
  const LayerGroups groups(config.cache);
  size_pool(config.cache, groups, default_bytes);
  std::vector<abi::PoolLayout> layouts;
  for (uint32_t group = 0; group < groups.size(); ++group) layouts.push_back(groups.layout(group, config.cache.bytes));
  if (!groups.have_like_pages()) config.park_after = 0ns;

  const bool on_gpu = config.backend == BackendChoice::kCuda;
  auto backend = (on_gpu ? make_cuda_backend : make_cpu_backend)({.layouts = layouts,
                                                                  .pool_bytes = config.cache.bytes,
                                                                  .host_pool_bytes = config.cache.host_bytes,
                                                                  .zeroed_pages = config.cache.scheduler_pages,
                                                                  .poison = config.test_hooks.poison,
                                                                  .first_command = config.test_hooks.first_command,
                                                                  .threads = config.cpu_threads,
                                                                  .park_after = config.park_after,
                                                                  .keeps_timeline = config.test_hooks.keeps_timeline,
                                                                  .gpu = config.gpu.value_or(0)});
  if (!why.empty()) spdlog::info("chose the {} backend: {}", on_gpu ? "cuda" : "cpu", why);
  return backend;
} catch (const std::runtime_error& error) {
  throw EngineError(error.what());
}

}  // namespace attnd
