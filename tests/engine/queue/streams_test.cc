// An engine beside the caller's own CUDA streams.
#include <cuda_runtime_api.h>

#include <future>
#include <thread>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

// One token of one head, whose value and result lie on the device. Its stream writes the value late.
class LateValue {
 public:
  explicit LateValue(Engine& engine)
      : engine_(engine),
        in_(engine.allocate(Memory::kDevice, kBytes)),
        out_(engine.allocate(Memory::kDevice, 2 * kBytes)),
        seen_(engine.allocate(Memory::kMapped, kBytes)) {}

  // Returns a byte of v_rd, as the stream's next work sees it.
  int step(Handle handle, cudaStream_t stream, int byte) {
    const Row row{.rewind = true};
    const Tensor tensor{DType::kBF16, {1, 2, 64}, in_.bytes(), Memory::kDevice};
    const std::span<std::byte> v_rd = out_.bytes().last(kBytes);
    cudaLaunchHostFunc(
        stream, [](void*) { std::this_thread::sleep_for(20ms); }, nullptr);
    cudaMemsetAsync(in_.bytes().data(), byte, kBytes, stream);
    const Destinations to{.k_rd = out_.bytes().first(kBytes), .v_rd = v_rd};
    const Pending pending =
        engine_.submit(handle, {.rows = {&row, 1}, .k = tensor, .v = tensor, .destinations = to, .stream = stream})
            .value();
    cudaMemcpyAsync(seen_.bytes().data(), v_rd.data(), kBytes, cudaMemcpyDefault, stream);
    cudaStreamSynchronize(stream);
    return static_cast<int>(seen_.bytes().back());
  }

 private:
  static constexpr size_t kBytes = 256;

  Engine& engine_;
  Buffer in_, out_, seen_;
};

TEST_CASE("Each thread's step keeps its place in that thread's own default stream", "[streams]") {
  if (!on_gpu()) ATTND_SKIP("needs a GPU");
  Scheduler s({.park_after = GENERATE(0ms, 1ms)});
  const auto steps = [&](const std::string& name) {
    const Handle handle = s.engine().open(name).value().handle;
    LateValue value(s.engine());
    std::vector<int> seen;
    for (int byte = 1; byte <= 6; ++byte) seen.push_back(value.step(handle, cudaStreamPerThread, byte));
    return seen;
  };
  auto other = std::async(std::launch::async, steps, "other");
  CHECK(steps("own") == std::vector{1, 2, 3, 4, 5, 6});
  CHECK(other.get() == std::vector{1, 2, 3, 4, 5, 6});
}

TEST_CASE("submit returns only once the step is in its stream", "[streams]") {
  if (!on_gpu()) ATTND_SKIP("needs a GPU");
  Scheduler s({.park_after = 0ms});
  LateValue value(s.engine());
  s.engine().hold_for_test(true);  // the step reaches the ring, but cannot be launched
  const std::jthread later([&] {
    std::this_thread::sleep_for(200ms);
    s.engine().hold_for_test(false);
  });
  CHECK(value.step(s.handle(), cudaStreamLegacy, 7) == 7);
}

TEST_CASE("A stream that is being captured is refused, and its capture goes on", "[streams]") {
  if (!on_gpu()) ATTND_SKIP("needs a GPU");
  Scheduler s({.park_after = GENERATE(0ms, 1ms)});
  s.step({{1, 0}});
  cudaStream_t stream = nullptr;
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  CHECK(s.try_submit({{1, 1}}, {}, [&](Step& step) { step.stream = stream; }) == "malformed");
  std::this_thread::sleep_for(100ms);  // the engine's own thread looks at the GPU meanwhile
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
  s.step({{1, 1}});
}

}  // namespace
}  // namespace attnd::testing
