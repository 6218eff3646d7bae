// The host's side of the CUDA backend: the GPU's memory, and the kernel's launches.
#include "attnd/kernels/backend.h"

#include <atomic>

#include "attnd/kernels/abi/ring_access.h"
#include "attnd/kernels/cuda/resident/launch.h"
#include "attnd/kernels/cuda/resources.h"

namespace attnd::cuda {
namespace {

constexpr int kNaNBytes = 0xFF;  // in every format

template <DType kCache, bool kPacked = false>
Kernel kernel_of_dim(uint32_t dim) {
  return dim == 64    ? kernel_for<kCache, kPacked, 64>()
         : dim == 128 ? kernel_for<kCache, kPacked, 128>()
                      : kernel_for<kCache, kPacked, 256>();
}

Kernel kernel_of(const BackendConfig& config) {
  const abi::PoolLayout& layout = config.layout;
  const uint32_t dim = abi::padded(layout.head_dim);
  if (config.keeps_timeline) {
    if (layout.dtype == DType::kBF16 && !layout.packed && dim == 128)
      return kernel_for<DType::kBF16, false, 128, true>();
    throw std::runtime_error("only the kernel for unpacked bf16 and head dims from 68 to 128 can keep a timeline");
  }
  switch (layout.dtype) {
    case DType::kBF16: return layout.packed ? kernel_of_dim<DType::kBF16, true>(dim) : kernel_of_dim<DType::kBF16>(dim);
    case DType::kF16: return kernel_of_dim<DType::kF16>(dim);
    default: return kernel_of_dim<DType::kFP8>(dim);
  }
}

// As if every command before `first` had come and gone.
Relay relay_before(uint64_t first, const abi::Ring& ring, uint32_t blocks) {
  Relay relay = {.first_command = first};
  std::ranges::copy(ring.slots, relay.slots);
  for (uint64_t command = first; command < first + abi::kCommandSlots; ++command) {
    relay.arrivals[command % abi::kCommandSlots].count = arrivals_after(command, blocks) - blocks;
  }
  return relay;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendConfig& config)
      : gpu_(config.gpu),
        properties_(usable_gpu(gpu_)),
        kernel_(kernel_of(config)),
        geometry_{.blocks = std::min<uint32_t>(properties_.multiProcessorCount, kMostBlocks),
                  .tile_tokens = kernel_.tile_tokens},
        sums_(allocate_on_device<float>(partials() * abi::padded(config.layout.head_dim), "partial results")),
        folds_(allocate_on_device<float>(geometry_.blocks * fold_floats(abi::padded(config.layout.head_dim)),
                                         "partial results")),
        pool_(allocate_on_device<std::byte>(config.layout.bytes(), "the cache")),
        launch_(make_launch(config)),
        launched_end_(config.first_command) {
    initialise_memory(config);
    check(cudaFuncSetAttribute(kernel_.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel_.shared_bytes),
          "load the kernel");
    if (is_resident()) launch(kernel_stream_.get());
  }

  ~CudaBackend() override {
    abi::set_control(*ring_, abi::Control::kAbort);
    wait_until_gone();
  }

  std::string device() const override { return properties_.name; }
  abi::Geometry geometry() const override { return geometry_; }
  abi::Ring& ring() override { return *ring_; }
  std::byte* arena() override { return host_arena_.get(); }

  // The kernel may decide to leave just as a command arrives. Then `await` returns, and the next call here relaunches.
  uint64_t wake(uint64_t end, std::optional<CudaStream> stream) override {
    if (is_resident()) {
      if (is_leaving()) launch(kernel_stream_.get());
      return end;
    }
    for (; launched_end_ < end && abi::control(*ring_) == abi::Control::kRun; ++launched_end_) {
      launch_.single = {launched_end_, abi::try_fetch(*ring_, launched_end_).value()};
      launch_.single.command.step.staged_tokens = 0;  // or a block would wait for the others' stagers
      launch(static_cast<cudaStream_t>(stream.value_or(kernel_stream_.get())));
    }
    return launched_end_;
  }

  bool is_delayed(uint64_t number) override { return number < launched_end_ && !abi::has_begun(*ring_, number); }

  bool parked() override { return !is_resident() || (is_leaving() && kernel_state() == cudaSuccess); }

  std::optional<std::string> fault() override {
    const cudaError_t state = kernel_state();
    if (state == cudaSuccess || state == cudaErrorNotReady) return std::nullopt;
    return cudaGetErrorString(state);
  }

  void await(uint64_t number) override {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    while (!abi::is_complete(*ring_, number) && !is_leaving() && std::chrono::steady_clock::now() < deadline) {
    }
  }

  bool is_resident() const override { return !launch_.is_single; }

  // With no GpuScope, since a default stream is that of the caller's current GPU.
  std::optional<std::string> check_stream(CudaStream stream) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    int gpu = gpu_;
    cudaError_t error = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture);
    if (capture != cudaStreamCaptureStatusNone) return "is being captured, but a step cannot be part of a CUDA graph";
    if (error == cudaSuccess) error = cudaStreamGetDevice(static_cast<cudaStream_t>(stream), &gpu);
    if (error != cudaSuccess) return std::string("cannot be used: ") + cudaGetErrorString(cudaGetLastError());
    if (gpu == gpu_) return std::nullopt;
    return "is on GPU " + std::to_string(gpu) + ", but the engine is on GPU " + std::to_string(gpu_);
  }

  // cudaStreamPerThread names another stream on the thread that may make the launch, so ours stands in for it.
  std::optional<CudaStream> follow(CudaStream stream) override {
    if (!is_resident() && stream != cudaStreamPerThread) return stream;
    const GpuScope scope(gpu_);
    if (is_resident()) {
      check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for the step's stream");
      return std::nullopt;
    }
    order_streams(cudaStreamPerThread, kernel_stream_.get());
    return kernel_stream_.get();
  }

  void precede(CudaStream stream) override {
    if (stream != cudaStreamPerThread) return;
    const GpuScope scope(gpu_);
    order_streams(kernel_stream_.get(), cudaStreamPerThread);
  }

  uint64_t launches() const override { return launches_; }

  std::optional<abi::Timeline> timeline() override {
    if (launch_.timeline == nullptr) return std::nullopt;
    abi::Timeline timeline;
    copy(&timeline, timeline_.get(), sizeof timeline);
    return timeline;
  }

  // Device buffers come from the stream-ordered allocator, which can free them while the kernel is resident.
  void* allocate(Memory memory, size_t bytes) override {
    const GpuScope scope(gpu_);
    if (memory != Memory::kDevice) return allocate_mapped<std::byte>(bytes).release();
    void* data = nullptr;
    const std::string doing = "allocate " + mebibytes(bytes) + " of GPU memory";
    check(cudaMallocAsync(&data, bytes, copy_stream_.get()), doing);
    check(cudaStreamSynchronize(copy_stream_.get()), doing);
    return data;
  }

  void free(Memory memory, void* data) override {
    const GpuScope scope(gpu_);
    wait_if_aborted();
    memory == Memory::kDevice ? cudaFreeAsync(data, copy_stream_.get()) : cudaFreeHost(data);
  }

  // On every system that has a Hopper GPU, it sees registered memory at the host's address.
  void pin(std::span<std::byte> pages) override {
    const GpuScope scope(gpu_);
    check(cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterMapped),
          "pin " + mebibytes(pages.size()) + " of host memory");
  }

  void unpin(std::span<std::byte> pages) override {
    const GpuScope scope(gpu_);
    wait_if_aborted();
    cudaHostUnregister(pages.data());
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const GpuScope scope(gpu_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copy_stream_.get()), "copy a tensor");
    check(cudaStreamSynchronize(copy_stream_.get()), "copy a tensor");
  }

 private:
  Launch make_launch(const BackendConfig& config) const {
    Launch made{Context{.layout = config.layout,
                        .geometry = geometry_,
                        .pool = pool_.get(),
                        .arena = arena_.get(),
                        .host_arena = host_arena_.get(),
                        .scratch = {sums_.get(), denominators_.get(), folds_.get(), stages_.get()},
                        .tickets = relay_->tickets,
                        .used_prefetches = &relay_->look_ahead.used_tiles,
                        .wide_vectors = &relay_->wide_vectors,
                        .timeline = config.keeps_timeline ? timeline_->data() : nullptr}};
    made.ring = ring_.get();
    made.relay = relay_.get();
    made.park_after_ns = config.park_after ? static_cast<uint64_t>(config.park_after->count()) : ~uint64_t{0};
    made.is_single = config.park_after == std::chrono::nanoseconds(0);
    return made;
  }

  size_t partials() const { return size_t{abi::kCommandSlots} * geometry_.partials(); }
  bool is_leaving() const { return is_resident() && abi::parks(*ring_) == launches_; }

  cudaError_t kernel_state() const {
    const GpuScope scope(gpu_);
    return cudaStreamQuery(kernel_stream_.get());
  }

  // A single launch may be in any stream.
  void wait_until_gone() {
    const GpuScope scope(gpu_);
    is_resident() ? cudaStreamSynchronize(kernel_stream_.get()) : cudaDeviceSynchronize();
  }

  // An abort fails the steps at once, but the kernel may still be in their tensors.
  void wait_if_aborted() {
    if (abi::control(*ring_) == abi::Control::kAbort) wait_until_gone();
  }

  void initialise_memory(const BackendConfig& config) {
    const auto fill = [&](void* data, int byte, size_t bytes) {
      check(cudaMemsetAsync(data, byte, bytes, copy_stream_.get()), "clear GPU memory");
    };
    const abi::PoolLayout& layout = config.layout;
    if (config.poison) fill(pool_.get(), kNaNBytes, layout.bytes());
    for (uint32_t layer = 0; config.zeroed_pages > 0 && layer < layout.layers; ++layer) {
      fill(pool_.get() + layout.side_offset(layer, 0, 0, abi::kKey), 0, config.zeroed_pages * layout.page_bytes());
    }
    fill(sums_.get(), kUnwritten & 0xFF, partials() * abi::padded(layout.head_dim) * sizeof(float));
    fill(denominators_.get(), kUnwritten & 0xFF, partials() * sizeof(Denominator));
    fill(timeline_.get(), 0, sizeof(abi::Timeline));
    fill(stages_.get(), 0, abi::kCommandSlots * sizeof(Stage));

    abi::reset(*ring_, config.first_command);
    const Relay relay = relay_before(config.first_command, *ring_, geometry_.blocks);
    copy(relay_.get(), &relay, sizeof(relay));
  }

  // A resident kernel's blocks wait for each other, so it is cooperative. It queues behind a launch that is leaving.
  void launch(cudaStream_t stream) {
    const GpuScope scope(gpu_);
    launch_.number = launches_ + 1;
    void* arguments[] = {&launch_};
    const auto start = is_resident() ? cudaLaunchCooperativeKernel : cudaLaunchKernel;
    check(start(kernel_.function, geometry_.blocks, kernel_.threads, arguments, kernel_.shared_bytes, stream),
          "launch the kernel");
    ++launches_;
  }

  const int gpu_;
  const cudaDeviceProp properties_;
  const Kernel kernel_;
  const abi::Geometry geometry_;
  Stream kernel_stream_ = make_stream();
  Stream copy_stream_ = make_stream();

  Mapped<abi::Ring> ring_ = allocate_mapped<abi::Ring>(1);
  Mapped<std::byte> host_arena_ = allocate_mapped<std::byte>(abi::kArenaBytes);
  OnDevice<Relay> relay_ = allocate_on_device<Relay>(1, "the ring");
  OnDevice<std::byte> arena_ = allocate_on_device<std::byte>(abi::kArenaBytes, "plans");
  OnDevice<abi::Timeline> timeline_ = allocate_on_device<abi::Timeline>(1, "the timeline");
  OnDevice<Denominator> denominators_ = allocate_on_device<Denominator>(partials(), "partial results");
  OnDevice<Stage> stages_ = allocate_on_device<Stage>(abi::kCommandSlots, "staged inputs");
  OnDevice<float> sums_;
  OnDevice<float> folds_;
  OnDevice<std::byte> pool_;

  Launch launch_;
  uint64_t launched_end_;  // single launches have been made for the commands before this
  std::atomic<uint64_t> launches_ = 0;
};

}  // namespace
}  // namespace attnd::cuda

namespace attnd {

std::unique_ptr<Backend> make_cuda_backend(const BackendConfig& config) {
  const cuda::GpuScope scope(config.gpu);
  return std::make_unique<cuda::CudaBackend>(config);
}

uint64_t free_gpu_memory(int gpu) {
  cuda::usable_gpu(gpu);
  const cuda::GpuScope scope(gpu);
  size_t free = 0;
  size_t total = 0;
  cuda::check(cudaMemGetInfo(&free, &total), "use the GPU");
  return free;
}

}  // namespace attnd
