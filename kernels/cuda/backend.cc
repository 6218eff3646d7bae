// The host's side of the CUDA backend: the GPU's memory, and the kernel's launches.
#include "attnd/kernels/backend.h"

#include <atomic>

#include "attnd/kernels/abi/ring_access.h"
#include "attnd/kernels/cuda/choose_kernel.h"
#include "attnd/kernels/cuda/resident/launch.h"
#include "attnd/kernels/cuda/resources.h"

namespace attnd::cuda {
namespace {

constexpr int kNaNBytes = 0xFF;  // in every format

Kernel kernel_of(const abi::PoolLayout& layout, bool keeps_timeline) {
  if (!keeps_timeline) {
    return choose_kernel(
        layout, []<DType kCache, bool kPacked, uint32_t kDim>() { return kernel_for<kCache, kPacked, kDim>(); });
  }
  if (layout.dtype == DType::kBF16 && !layout.packed && layout.width(abi::kKey) == 128)
    return kernel_for<DType::kBF16, false, 128, true>();
  throw std::runtime_error("only the kernel for unpacked bf16 and head dims from 68 to 128 can keep a timeline");
}

// What the launches for one layer group have of their own.
struct Group {
  abi::PoolLayout layout;
  Kernel kernel;
  abi::Geometry geometry;
};

std::vector<Group> groups_of(const BackendConfig& config, int multiprocessors) {
  std::vector<Group> groups;
  for (const abi::PoolLayout& layout : config.layouts) {
    const Kernel kernel = kernel_of(layout, config.keeps_timeline);
    groups.push_back({layout, kernel, geometry_of(kernel, layout, multiprocessors)});
  }
  return groups;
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
        groups_(groups_of(config, properties_.multiProcessorCount)),
        pool_(allocate_on_device<std::byte>(config.pool_bytes, "the cache")),
        host_pool_(config.host_pool_bytes == 0 ? nullptr : allocate_mapped<std::byte>(config.host_pool_bytes)),
        launch_(make_launch(config)),
        launched_end_(config.first_command) {
    initialise_memory(config);
    for (const auto& [layout, kernel, geometry] : groups_) {
      check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
            "load the kernel");
    }
    if (is_resident()) launch(kernel_stream_.get());
  }

  ~CudaBackend() override {
    abi::set_control(*ring_, abi::Control::kAbort);
    wait_until_gone();
  }

  std::string device() const override { return properties_.name; }
  abi::Geometry geometry(uint32_t layer_group) const override { return groups_[layer_group].geometry; }
  abi::Ring& ring() override { return *ring_; }
  std::byte* arena() override { return host_arena_.get(); }
  std::byte* pool() override { return pool_.get(); }
  std::byte* host_pool() override { return host_pool_.get(); }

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

  void copy_all(std::span<const ByteCopy> copies) override {
    constexpr size_t kMostInBatch = 256;  // the copy engine starts on one batch while the next is listed
    const GpuScope scope(gpu_);
    cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                       .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    size_t first = 0;
    for (; !copies.empty(); copies = copies.subspan(std::min(copies.size(), kMostInBatch))) {
      std::vector<void*> to;
      std::vector<const void*> from;
      std::vector<size_t> bytes;
      for (const ByteCopy& each : copies.first(std::min(copies.size(), kMostInBatch))) {
        to.push_back(each.to), from.push_back(each.from), bytes.push_back(each.bytes);
      }
#if CUDART_VERSION >= 13000
      check(cudaMemcpyBatchAsync(to.data(), from.data(), bytes.data(), to.size(), &attributes, &first, 1,
                                 page_stream_.get()),
            "copy pages");
#else
      size_t failed = 0;
      check(cudaMemcpyBatchAsync(to.data(), const_cast<void**>(from.data()), bytes.data(), to.size(), &attributes,
                                 &first, 1, &failed, page_stream_.get()),
            "copy pages");
#endif
    }
    check(cudaStreamSynchronize(page_stream_.get()), "copy pages");
  }

 private:
  Launch make_launch(const BackendConfig& config) const {
    Launch made{Context{.pool = pool_.get(),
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

  uint32_t blocks() const { return groups_.front().geometry.blocks; }

  // Scratch is all kUnwritten between commands, so the groups take turns with it.
  size_t most_of_groups(auto count) const { return count(std::ranges::max(groups_, {}, count)); }
  size_t partials() const {
    return abi::kCommandSlots * most_of_groups([](const Group& group) { return group.geometry.partials(); });
  }
  size_t sum_floats() const {
    return abi::kCommandSlots * most_of_groups([](const Group& group) {
             return group.geometry.partials() * group.layout.width(abi::kValue);
           });
  }
  size_t block_fold_floats() const {
    return most_of_groups([](const Group& group) { return fold_floats(group.layout.width(abi::kValue)); });
  }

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
    const abi::PoolLayout& layout = config.layouts.front();
    if (config.poison) fill(pool_.get(), kNaNBytes, config.pool_bytes);
    for (uint32_t layer = 0; config.zeroed_pages > 0 && layer < layout.layers; ++layer) {
      fill(pool_.get() + layout.page_offset(layer, 0), 0, config.zeroed_pages * layout.page_bytes());
    }
    fill(sums_.get(), kUnwritten & 0xFF, sum_floats() * sizeof(float));
    fill(denominators_.get(), kUnwritten & 0xFF, partials() * sizeof(Denominator));
    fill(timeline_.get(), 0, sizeof(abi::Timeline));
    fill(stages_.get(), 0, abi::kCommandSlots * sizeof(Stage));

    abi::reset(*ring_, config.first_command);
    const Relay relay = relay_before(config.first_command, *ring_, blocks());
    copy(relay_.get(), &relay, sizeof(relay));
  }

  // A resident kernel's blocks wait for each other, so it is cooperative. It queues behind a launch that is leaving.
  void launch(cudaStream_t stream) {
    const GpuScope scope(gpu_);
    const auto& [layout, kernel, geometry] = groups_[is_resident() ? 0 : launch_.single.command.step.layer_group];
    launch_.layout = layout;
    launch_.geometry = geometry;
    launch_.number = launches_ + 1;
    void* arguments[] = {&launch_};
    const auto start = is_resident() ? cudaLaunchCooperativeKernel : cudaLaunchKernel;
    check(start(kernel.function, geometry.blocks, kernel.threads, arguments, kernel.shared_bytes, stream),
          "launch the kernel");
    ++launches_;
  }

  const int gpu_;
  const cudaDeviceProp properties_;
  const std::vector<Group> groups_;
  Stream kernel_stream_ = make_stream();
  Stream copy_stream_ = make_stream();
  Stream page_stream_ = make_stream();

  Mapped<abi::Ring> ring_ = allocate_mapped<abi::Ring>(1);
  Mapped<std::byte> host_arena_ = allocate_mapped<std::byte>(abi::kArenaBytes);
  OnDevice<Relay> relay_ = allocate_on_device<Relay>(1, "the ring");
  OnDevice<std::byte> arena_ = allocate_on_device<std::byte>(abi::kArenaBytes, "plans");
  OnDevice<abi::Timeline> timeline_ = allocate_on_device<abi::Timeline>(1, "the timeline");
  OnDevice<Denominator> denominators_ = allocate_on_device<Denominator>(partials(), "partial results");
  OnDevice<Stage> stages_ = allocate_on_device<Stage>(abi::kCommandSlots, "staged inputs");
  OnDevice<float> sums_ = allocate_on_device<float>(sum_floats(), "partial results");
  OnDevice<float> folds_ = allocate_on_device<float>(blocks() * block_fold_floats(), "partial results");
  OnDevice<std::byte> pool_;
  Mapped<std::byte> host_pool_;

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
