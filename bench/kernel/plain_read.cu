// attnd-plain-read: how long the GPU takes to read a number of contiguous bytes and do nothing else with them.
//
// Takes pairs of BYTES LAYERS, and prints microseconds a read for each pair, on a line of its own. Reads rotate over
// LAYERS stretches of memory in a CUDA graph, and the figure is that of the fastest of several launch shapes.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr unsigned kThreads = 512;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <typename T>
auto device_array(size_t count) {
  T* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return std::unique_ptr<T, cudaError_t (*)(void*)>(data, cudaFree);
}

__device__ uint32_t scrambled(uint64_t index) {
  index *= 0x9e3779b97f4a7c15;
  return static_cast<uint32_t>((index ^ index >> 29) * 0xd1342543de82ef95 >> 32);
}

// Fills `vectors` with random bits, and adds all their words to `total`.
__global__ void fill(uint4* vectors, size_t count, uint64_t seed, uint32_t* total) {
  uint32_t sum = 0;
  for (size_t i = size_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += size_t{gridDim.x} * kThreads) {
    const uint64_t word = (seed + i) * 4;
    const uint4 vector = {scrambled(word), scrambled(word + 1), scrambled(word + 2), scrambled(word + 3)};
    vectors[i] = vector;
    sum += vector.x + vector.y + vector.z + vector.w;
  }
  atomicAdd(total, sum);
}

__device__ uint4 load_once(const uint4* from) {
  uint4 vector;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(from));
  return vector;
}

// A thread reports its sum only from `threshold` up. So the same code is checked (at 0) and timed with next to no
// writes (at the maximum), and the compiler cannot drop a load.
template <unsigned kLoads>
__global__ __launch_bounds__(kThreads) void sum_words(const uint4* vectors, size_t count, uint32_t threshold,
                                                      uint32_t* total) {
  constexpr size_t kTile = size_t{kThreads} * kLoads;
  uint32_t sum = 0;
  for (size_t first = blockIdx.x * kTile + threadIdx.x; first < count; first += gridDim.x * kTile) {
    uint4 loaded[kLoads] = {};
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      if (first + i * kThreads < count) loaded[i] = load_once(vectors + first + i * kThreads);
    }
#pragma unroll
    for (const uint4& vector : loaded) sum += vector.x + vector.y + vector.z + vector.w;
  }
  if (sum >= threshold) atomicAdd(total, sum);
}

struct Launch {
  void (*kernel)(const uint4*, size_t, uint32_t, uint32_t*);
  unsigned blocks;
};

// For each unrolling: a block a tile, and two blocks an SM that stride over the tiles.
std::vector<Launch> launches_for(size_t count) {
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  std::vector<Launch> launches;
  for (const auto& [kernel, loads] : {std::pair{&sum_words<2>, 2U}, {&sum_words<4>, 4U}, {&sum_words<8>, 8U}}) {
    const auto tiles = static_cast<unsigned>((count - 1) / (kThreads * loads) + 1);
    launches.push_back({kernel, tiles});
    if (tiles > 2U * sms) launches.push_back({kernel, 2U * sms});
  }
  return launches;
}

// The median time of a graph's replays, which are queued back to back after one to warm up.
float replay_microseconds(cudaGraph_t graph, cudaStream_t stream) {
  constexpr int kReplays = 5;
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiate(&replay, graph, 0));
  cudaEvent_t ends[kReplays + 1];
  for (cudaEvent_t& end : ends) {
    check(cudaEventCreate(&end));
    check(cudaGraphLaunch(replay, stream));
    check(cudaEventRecord(end, stream));
  }
  check(cudaStreamSynchronize(stream));
  float milliseconds[kReplays];
  for (int i = 0; i < kReplays; ++i) check(cudaEventElapsedTime(&milliseconds[i], ends[i], ends[i + 1]));
  for (cudaEvent_t end : ends) check(cudaEventDestroy(end));
  check(cudaGraphExecDestroy(replay));
  std::sort(milliseconds, milliseconds + kReplays);
  return 1000 * milliseconds[kReplays / 2];
}

float read_microseconds(size_t bytes, size_t layers, cudaStream_t stream) {
  if (bytes < sizeof(uint4) || layers == 0) throw std::invalid_argument("BYTES must be 16 or more, LAYERS 1 or more");
  const size_t count = bytes / sizeof(uint4);
  const auto vectors = device_array<uint4>(count * layers);
  const auto total = device_array<uint32_t>(1);
  const auto total_after = [&](auto launch) {
    uint32_t sum = 0;
    check(cudaMemsetAsync(total.get(), 0, sizeof(sum), stream));
    launch();
    check(cudaGetLastError());
    check(cudaMemcpyAsync(&sum, total.get(), sizeof(sum), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return sum;
  };
  const uint32_t written =
      total_after([&] { fill<<<1024, kThreads, 0, stream>>>(vectors.get(), count * layers, bytes, total.get()); });

  float best = std::numeric_limits<float>::infinity();
  for (const Launch& launch : launches_for(count)) {
    const auto read_layers = [&](uint32_t threshold) {
      for (size_t layer = 0; layer < layers; ++layer) {
        const uint4* first = vectors.get() + layer * count;
        launch.kernel<<<launch.blocks, kThreads, 0, stream>>>(first, count, threshold, total.get());
      }
    };
    if (total_after([&] { read_layers(0); }) != written) throw std::runtime_error("a read gave the wrong checksum");

    // Several rounds a graph (up to 4 GB), so that starting one costs a read next to nothing.
    const size_t rounds = std::clamp<size_t>(4'000'000'000 / (bytes * layers), 1, 4);
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (size_t round = 0; round < rounds; ++round) read_layers(UINT32_MAX);
    check(cudaStreamEndCapture(stream, &graph));
    best = std::min(best, replay_microseconds(graph, stream) / static_cast<float>(rounds * layers));
    check(cudaGraphDestroy(graph));
  }
  return best;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3 || argc % 2 == 0) throw std::invalid_argument("usage: attnd-plain-read BYTES LAYERS [BYTES LAYERS]...");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  for (int i = 1; i < argc; i += 2) {
    std::printf("%.3f\n", read_microseconds(std::stoull(argv[i]), std::stoull(argv[i + 1]), stream));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "attnd-plain-read: %s\n", error.what());
  return 1;
}
