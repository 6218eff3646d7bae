// The CPU backend, failed in the middle of an item.
#include <thread>

#include "attnd/runtime/cache/shape_cache.h"
#include "attnd/runtime/queue/batcher.h"
#include "attnd/runtime/startup.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

TEST_CASE("After a failure, no memory is freed while a worker may still write to it", "[failure]") {
  constexpr uint32_t kContext = 1 << 18;  // one item, that takes a good part of a second
  EngineConfig config{.backend = BackendChoice::kCpu,
                      .cache = {.kv_heads = 1, .head_dim = 256, .page_size = 256, .pages = 1, .scheduler_pages = 1},
                      .cpu_threads = 1};
  const std::vector<float> q(128 * 256);
  std::vector<float> out(q.size(), 1);
  const Row row{.position = kContext - 1};
  const Step step{.rows = {&row, 1},
                  .q = Tensor{DType::kF32, {1, 128, 256}, std::as_bytes(std::span(q)), Memory::kMapped},
                  .destinations = Destinations{.out = std::as_writable_bytes(std::span(out))}};
  SequenceTable sequences;
  sequences[0].tables.emplace_back().pages.write(0, std::vector<PageId>(kContext / 256));

  std::unique_ptr<Backend> backend = start_backend(config);
  {
    BufferPool buffers(*backend);
    const LayerGroups groups(config.cache);
    Batcher batcher(*backend, buffers,
                    {.planners = {{backend->geometry(0), groups.layout(0, config.cache.bytes)}},
                     .places = groups.places(),
                     .stall_timeout = 1ms});
    const std::unique_ptr<Job> job = make_job(step, config.cache, buffers);
    job->shape = ShapeCache(config.cache).shape_of({.group = 128}, step.rows, sequences, true);
    const Buffer staging = buffers.allocate(Memory::kMapped, 1);
    batcher.add(*job);
    std::this_thread::sleep_for(20ms);
    batcher.watch(1s);
    REQUIRE_FALSE(batcher.wait(*job));
  }
  const std::vector<float> when_freed = out;
  backend.reset();
  CHECK((out == when_freed));
}

}  // namespace
}  // namespace attnd::testing
