// The CPU backend: the memory that a GPU would hold, and worker threads in place of its kernel.
#include "attnd/kernels/backend.h"

#include <cstring>
#include <new>
#include <stdexcept>

#include "attnd/kernels/cpu/host.h"
#include "attnd/kernels/cpu/workers.h"

namespace attnd::cpu {
namespace {

constexpr std::align_val_t kAlignment{128};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendConfig& config)
      : layouts_(config.layouts),
        threads_(config.threads != 0 ? config.threads : usable_cores()),
        pool_(config.pool_bytes),
        host_pool_(std::max<uint64_t>(config.host_pool_bytes, 1)),
        workers_(config, {threads_, kTileTokens}, ring_, pool_.at(), arena_.at()) {
    pool_.prefer_huge_pages();
    if (!config.poison) return;
    pool_.poison(0, pool_.bytes());
    const abi::PoolLayout& layout = layouts_.front();
    for (uint32_t layer = 0; layer < layout.layers; ++layer)
      std::memset(pool_.at(layout.page_offset(layer, 0)), 0, config.zeroed_pages * layout.page_bytes());
  }

  std::string device() const override {
    const char* threads = threads_ == 1 ? " thread, " : " threads, ";
    return processor_name() + ", " + std::to_string(threads_) + threads + vector_target();
  }
  abi::Geometry geometry(uint32_t layer_group) const override {
    return {threads_, kTileTokens, /*hidden_queries=*/4, layouts_[layer_group].item_queries()};
  }
  abi::Ring& ring() override { return ring_; }
  std::byte* arena() override { return arena_.at(); }
  std::byte* pool() override { return pool_.at(); }
  std::byte* host_pool() override { return host_pool_.at(); }

  uint64_t wake(uint64_t end, std::optional<CudaStream> /*stream*/) override {
    workers_.wake();
    return end;
  }
  bool is_delayed(uint64_t /*number*/) override { return false; }
  bool parked() override { return true; }
  std::optional<std::string> fault() override { return std::nullopt; }
  void await(uint64_t number) override { workers_.await(number, std::chrono::milliseconds(1)); }
  bool is_resident() const override { return false; }
  std::optional<std::string> check_stream(CudaStream /*stream*/) override { return std::nullopt; }
  std::optional<CudaStream> follow(CudaStream /*stream*/) override { return std::nullopt; }
  void precede(CudaStream /*stream*/) override {}
  uint64_t launches() const override { return 1; }
  std::optional<abi::Timeline> timeline() override { return std::nullopt; }

  void* allocate(Memory /*memory*/, size_t bytes) override {
    void* data = ::operator new(bytes, kAlignment, std::nothrow);
    if (data == nullptr) throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes of memory");
    return data;
  }
  void free(Memory /*memory*/, void* data) override {
    workers_.join_if_aborted();
    ::operator delete(data, kAlignment);
  }
  void pin(std::span<std::byte> /*pages*/) override {}
  void unpin(std::span<std::byte> /*pages*/) override { workers_.join_if_aborted(); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void copy_all(std::span<const ByteCopy> copies) override {
    for (const auto& [to, from, bytes] : copies) std::memcpy(to, from, bytes);
  }

 private:
  abi::Ring ring_{};
  std::vector<abi::PoolLayout> layouts_;
  uint32_t threads_;
  Mapping pool_;
  Mapping host_pool_;
  Mapping arena_{abi::kArenaBytes};
  Workers workers_;  // last, so that it stops before the rest is freed
};

}  // namespace
}  // namespace attnd::cpu

namespace attnd {

std::unique_ptr<Backend> make_cpu_backend(const BackendConfig& config) {
  // The pool is mapped lazily. One that cannot fit would start well, and be killed when its pages came into use.
  const uint64_t available = cpu::available_memory();
  if (const uint64_t bytes = config.pool_bytes + config.host_pool_bytes; bytes > available) {
    throw std::runtime_error("the cache needs " + std::to_string(bytes >> 20) + " MiB, but only " +
                             std::to_string(available >> 20) + " MiB of memory is available");
  }
  return std::make_unique<cpu::CpuBackend>(config);
}

}  // namespace attnd
