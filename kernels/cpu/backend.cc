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
      : geometry_{.blocks = config.threads != 0 ? config.threads : usable_cores(),
                  .tile_tokens = kTileTokens,
                  .hidden_queries = 4},
        pool_(config.layout.bytes()),
        workers_(config, geometry_, ring_, pool_.at(), arena_.at()) {
    pool_.prefer_huge_pages();
    const abi::PoolLayout& layout = config.layout;
    for (uint32_t layer = 0; config.poison && layer < layout.layers; ++layer) {
      pool_.poison(layout.side_offset(layer, config.zeroed_pages, 0, abi::kKey),
                   (layout.pages - config.zeroed_pages) * layout.page_bytes());
    }
  }

  std::string device() const override {
    const char* threads = geometry_.blocks == 1 ? " thread, " : " threads, ";
    return processor_name() + ", " + std::to_string(geometry_.blocks) + threads + vector_target();
  }
  abi::Geometry geometry() const override { return geometry_; }
  abi::Ring& ring() override { return ring_; }
  std::byte* arena() override { return arena_.at(); }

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

 private:
  abi::Ring ring_{};
  abi::Geometry geometry_;
  Mapping pool_;
  Mapping arena_{abi::kArenaBytes};
  Workers workers_;  // last, so that it stops before the rest is freed
};

}  // namespace
}  // namespace attnd::cpu

namespace attnd {

std::unique_ptr<Backend> make_cpu_backend(const BackendConfig& config) {
  // The pool is mapped lazily. One that cannot fit would start well, and be killed when its pages came into use.
  const uint64_t available = cpu::available_memory();
  if (config.layout.bytes() > available) {
    throw std::runtime_error("the cache needs " + std::to_string(config.layout.bytes() >> 20) + " MiB, but only " +
                             std::to_string(available >> 20) + " MiB of memory is available");
  }
  return std::make_unique<cpu::CpuBackend>(config);
}

}  // namespace attnd
