// Starting and stopping: settings, names, leases, draining and a backend that fails.
#include <atomic>
#include <thread>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

// Whether the condition comes true within a time that only a fault would use up.
bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(2ms);
  return condition();
}

TEST_CASE("An engine describes itself", "[lifecycle]") {
  Scheduler s({.layers = 3, .kv_heads = 4, .head_dim = 128, .page_size = 32, .pages = 90, .scheduler_pages = 20});
  const Description description = s.engine().describe();
  CHECK(description.backend == backend_name());
  CHECK(description.version == version());
  CHECK_FALSE(description.device.empty());
  CHECK_FALSE(description.batch_invariant);
  CHECK(description.cache.pages == 90);
  CHECK(description.cache.bytes == 90 * 3 * 32 * 4 * (description.cache.packed ? 260 : 256) * 2);
  CHECK(description.free_pages == 70);
}

TEST_CASE("A cache sized in bytes has the pages that fit", "[lifecycle]") {
  EngineConfig config = config_of({.pages = 0});
  config.cache.bytes = 10 * 8192 + 8191;
  CHECK(Engine(config).describe().cache.pages == 10);
}

TEST_CASE("A bad setting stops the engine from starting, and is named", "[lifecycle]") {
  const std::pair<Setup, const char*> setups[] = {{{.layers = 0}, "layers"},
                                                  {{.kv_heads = 0}, "kv_heads"},
                                                  {{.kv_heads = 257}, "kv_heads"},
                                                  {{.head_dim = 0}, "head_dim"},
                                                  {{.head_dim = 66}, "head_dim"},
                                                  {{.head_dim = 516}, "head_dim"},
                                                  {{.dtype = DType::kF32}, "dtype"},
                                                  {{.page_size = 0, .pages = 1}, "page_size"},
                                                  {{.page_size = 24}, "page_size"},
                                                  {{.page_size = 512}, "page_size"},
                                                  {{.pages = 4, .scheduler_pages = 5}, "scheduler_pages"},
                                                  {{.layers = 100, .pages = 1U << 30}, "memory"},
                                                  {{.limits = {.rows = 0}}, "rows"},
                                                  {{.park_after = -1ms}, "park_after"},
                                                  {{.park_after = 25h}, "park_after"}};
  for (const auto& [setup, word] : setups) {
    INFO(to_text(setup));
    CHECK_THROWS_AS(Engine(config_of(setup)), EngineError);
    CHECK_THROWS_WITH(Engine(config_of(setup)), ContainsSubstring(word) && !ContainsSubstring("\n"));
  }
  EngineConfig tiny = config_of({.pages = 0});
  tiny.cache.bytes = 100;
  CHECK_THROWS_WITH(Engine(tiny), ContainsSubstring("too small"));
  EngineConfig patient = config_of({});
  patient.stall_timeout = std::chrono::milliseconds::max();
  CHECK_THROWS_WITH(Engine(patient), ContainsSubstring("stall_timeout"));
  Scheduler().step({{1, 0}});
}

TEST_CASE("A name has 1 to 128 bytes", "[lifecycle][names]") {
  Scheduler s;
  CHECK(outcome(s.engine().open("")) == "malformed");
  CHECK(outcome(s.engine().open(std::string(129, 'n'))) == "malformed");
  CHECK_FALSE(s.engine().open(std::string(128, 'n')).value().resumed);
}

TEST_CASE("Reopening a name keeps its sequences, and ends its old handle", "[lifecycle][names]") {
  Scheduler s;
  s.fill(1, 5);
  const Handle old = s.handle();
  CHECK(s.reopen().resumed);
  const std::vector<SequenceId> ids = {1};
  for (const Handle handle : {old, Handle{}}) {
    CHECK(outcome(s.engine().release(handle, ids)) == "stale-handle");
    CHECK(outcome(s.engine().fork(handle, 2, ids)) == "stale-handle");
    CHECK(outcome(s.engine().read_cache(handle, {.sequence = 1, .tokens = 1})) == "stale-handle");
    CHECK(outcome(s.engine().list_sequences(handle)) == "stale-handle");
    CHECK(outcome(s.engine().close(handle)) == "stale-handle");
  }
  s.step({{1, 5}});
}

TEST_CASE("A handle from an earlier engine is stale", "[lifecycle][names]") {
  const Handle old = Scheduler().handle();
  CHECK(outcome(Scheduler().engine().list_sequences(old)) == "stale-handle");
}

TEST_CASE("Closing a name frees its pages, and completes its steps", "[lifecycle][names]") {
  Scheduler s({.pages = 4});
  Scheduler leaving(s, "leaving");
  {
    const Hold hold(s.engine());
    leaving.submit({{1, 0, 64}});
    s.engine().close(leaving.handle()).value();
    s.submit({{1, 0, 64}});
  }
  leaving.finish();
  s.finish();
  CHECK_FALSE(leaving.reopen().resumed);
  CHECK(leaving.lengths().empty());
}

TEST_CASE("A lease that runs out returns its name's pages", "[lifecycle][names]") {
  Scheduler s({.pages = 8});
  Scheduler patient(s, "patient", 1h);
  Scheduler silent(s, "silent");
  for (Scheduler* each : {&s, &patient, &silent}) each->fill(1, 32);
  const Handle leased = s.engine().open("silent", 30ms).value().handle;

  CHECK(eventually([&] { return s.free_pages() == 4; }));
  CHECK(outcome(s.engine().list_sequences(leased)) == "stale-handle");
  CHECK_FALSE(silent.reopen().resumed);
  s.check_cache();
  patient.check_cache();
}

TEST_CASE("Calls renew a lease", "[lifecycle][names]") {
  Scheduler s;
  Scheduler busy(s, "busy", 1s);
  for (uint32_t position = 0; position < 65; ++position) {
    busy.step({{1, position}});
    std::this_thread::sleep_for(20ms);
  }
}

TEST_CASE("Draining refuses new work, and completes the rest", "[lifecycle]") {
  Scheduler s;
  {
    const Hold hold(s.engine());
    for (uint32_t position = 0; position < 20; ++position) s.submit({{1, position}});
    s.engine().drain();
    CHECK(s.try_submit({{1, 20}}) == "draining");
    CHECK(outcome(s.engine().open("late")) == "draining");
  }
  s.finish();
}

TEST_CASE("A lease does not run while its name's step does", "[lifecycle][names]") {
  Scheduler s;
  Scheduler slow(s, "slow", 500ms);
  {
    const Hold hold(s.engine());
    slow.submit({{1, 0}});
    std::this_thread::sleep_for(700ms);
    CHECK(outcome(s.engine().list_sequences(slow.handle())) == "accepted");
  }
  slow.finish();
}

TEST_CASE("Steps behind a full ring are sent though nobody waits", "[lifecycle]") {
  Scheduler s;
  {
    const Hold hold(s.engine());
    for (uint32_t position = 0; position < 40; ++position) s.submit({{1, position}});
  }
  CHECK(eventually([&] { return s.engine().statistics().commands >= 40; }));
  s.finish();
}

TEST_CASE("A step whose Pending is dropped still lands", "[lifecycle]") {
  Scheduler s({.park_after = std::nullopt});
  const Values ones = s.uniform({1});
  const Row row{.sequence = 1};
  const Tensor tensor{DType::kF32, {1, 2, 64}, std::as_bytes(std::span(ones))};
  CHECK(s.engine().submit(s.handle(), {.rows = {&row, 1}, .k = tensor, .v = tensor}).ok());
  s.model().append({1, 0}, 0, ones, ones);
  check_close(s.mean({{1, 1}}, {5}), {3});
}

TEST_CASE("Calls fail once the backend stops answering", "[lifecycle][failure]") {
  if (on_gpu()) ATTND_SKIP("a failed kernel would take this process's CUDA context with it");
  std::atomic<int> failures = 0;
  EngineConfig config = config_of({});
  config.stall_timeout = 50ms;
  config.test_hooks.hang_after = 0;
  config.on_failure = [&](const std::string& cause) { failures += cause.empty() ? 0 : 1; };
  {
    Engine engine(config);
    const Handle handle = engine.open("test").value().handle;
    const Values zeros(128);
    const Tensor tensor{DType::kF32, {1, 2, 64}, std::as_bytes(std::span(zeros))};
    std::vector<Pending> steps;
    for (uint32_t position = 0; position < 2; ++position) {
      const Row row{.position = position};
      steps.push_back(engine.submit(handle, {.rows = {&row, 1}, .q = tensor, .k = tensor, .v = tensor}).value());
    }

    for (Pending& step : steps) CHECK_THROWS_WITH(step.wait(), ContainsSubstring("stopped answering"));
    CHECK_THROWS_AS(engine.open("late"), EngineError);
    CHECK_THROWS_AS(engine.list_sequences(handle), EngineError);
    CHECK(engine.describe().backend == "cpu");
    CHECK(eventually([&] { return failures > 0; }));
  }
  CHECK(failures == 1);
}

}  // namespace
}  // namespace attnd::testing
