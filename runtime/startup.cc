#include "attnd/runtime/startup.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>

#include "attnd/runtime/result.h"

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

void check_settings(const EngineConfig& config) {
  const CacheConfig& cache = config.cache;
  require_range("layers", cache.layers, 4096);
  require(cache.head_dim > 0 && cache.head_dim % 4 == 0 && cache.head_dim <= abi::kMaxHeadDim,
          "head_dim is {}, but must be a multiple of 4 up to {}", cache.head_dim, abi::kMaxHeadDim);
  require(std::has_single_bit(cache.page_size) && cache.page_size <= 256,
          "page_size is {}, but must be a power of two up to 256", cache.page_size);
  require(cache.dtype == DType::kBF16 || cache.dtype == DType::kF16 || cache.dtype == DType::kFP8,
          "the cache's dtype is {}, but must be bf16, f16 or fp8", name_of(cache.dtype));
  require(!cache.packed || layout_of(cache).can_pack(), "the cache is {}, with heads of {} and pages of {}, but {}",
          name_of(cache.dtype), cache.head_dim, cache.page_size, abi::kPackingNeeds);
  require(cache.pages == 0 || cache.bytes == 0, "the cache's size is given both in pages and in bytes");

  const Limits& limits = config.limits;
  require_range("the limit on q_heads", limits.q_heads, 4096);
  require_range("kv_heads", cache.kv_heads, limits.q_heads);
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

void size_pool(CacheConfig& cache, uint64_t default_bytes) {
  const uint64_t page_bytes = layout_of(cache).page_bytes() * cache.layers;
  if (cache.pages == 0) {
    const uint64_t bytes = cache.bytes > 0 ? cache.bytes : default_bytes;
    require(bytes >= page_bytes, "a cache of {} bytes is too small for one page, which takes {}", bytes, page_bytes);
    cache.pages = std::min(bytes / page_bytes, kMostPages);
  }
  require_range("pages", cache.pages, kMostPages);
  require(cache.pages <= (uint64_t{1} << 50) / page_bytes, "{} pages of {} bytes need more memory than there is",
          cache.pages, page_bytes);
  require(cache.scheduler_pages <= cache.pages, "scheduler_pages is {}, but the cache has only {} pages",
          cache.scheduler_pages, cache.pages);
  cache.bytes = cache.pages * page_bytes;
}

}  // namespace

abi::PoolLayout layout_of(const CacheConfig& cache) {
  const uint32_t page_shift = std::countr_zero(cache.page_size);
  return {cache.layers, cache.pages, cache.kv_heads, cache.head_dim, page_shift, cache.dtype, cache.packed};
}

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
  size_pool(config.cache, default_bytes);

  const bool on_gpu = config.backend == BackendChoice::kCuda;
  auto backend = (on_gpu ? make_cuda_backend : make_cpu_backend)({.layout = layout_of(config.cache),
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
