// The benchmark's figures are worth only as much as its check, so these show that the check can fail.

#include "attnd/bench/kernel/in_process.h"
#include "attnd/tests/reference/formats.h"
#include "attnd/tests/support/testing.h"

namespace attnd::bench {
namespace {

using testing::ContainsSubstring;

Case named(const std::string& name) { return select_cases({&name, 1}).at(0); }

Qkv<Bytes> results_of(const Workload& workload, Turn turn) {
  InProcess engine(workload, BackendChoice::kCpu);
  const auto route = engine.route(Memory::kDevice, 1);
  route->send(turn);
  route->receive();
  Qkv<Bytes> results;
  route->read_results(results);
  return results;
}

TEST_CASE("The check passes right results and fails wrong ones") {
  const Workload workload(named(GENERATE("tiny-decode", "tiny-fp8", "tiny-window")));
  const Turn turn = {.layer = 1, .input = 0};
  Qkv<Bytes> results = results_of(workload, turn);
  Checker checker(workload);
  REQUIRE_NOTHROW(checker.check(turn, results));

  SECTION("the output of another layer") { results[kQ] = results_of(workload, {.layer = 0, .input = 0})[kQ]; }
  SECTION("the output for stale inputs") { results[kQ] = results_of(workload, {.layer = 1, .input = 1})[kQ]; }
  SECTION("an output that is 2% too large") {
    std::vector<float> out = reference::decode(results[kQ], reference::Format::kBF16);
    for (float& value : out) value *= 1.02F;
    results[kQ] = reference::encode(out, reference::Format::kBF16);
  }
  SECTION("an output of NaN") { std::ranges::fill(results[kQ], std::byte{0xFF}); }
  SECTION("one bit of k_rd") { results[kK].front() ^= std::byte{1}; }
  SECTION("one bit of v_rd") { results[kV].back() ^= std::byte{1}; }
  CHECK_THROWS_AS(checker.check(turn, results), std::runtime_error);
}

TEST_CASE("A route whose results go wrong while it is timed gives no figure") {
  // After the round that is checked first, it sends every step to layer 0.
  struct Drifting : Route {
    std::unique_ptr<Route> real;
    uint32_t sent = 0;

    void send(Turn turn) override { real->send({sent++ < 2 ? turn.layer : 0, turn.input}); }
    void receive() override { real->receive(); }
    void read_results(Qkv<Bytes>& results) override { real->read_results(results); }
  };
  const Workload workload(named("tiny-forks"));
  InProcess engine(workload, BackendChoice::kCpu);
  Drifting route;
  route.real = engine.route(Memory::kDevice, 1);

  CHECK_THROWS_WITH(Timer(workload, {}, {}).measure(route, Pace::kOneAtATime), ContainsSubstring("relative error"));
  CHECK(route.sent > 100);
}

TEST_CASE("Bytes, FLOPs and layers follow from a case's shape") {
  CHECK(named("8x16384").kv_bytes() == 512U << 20);
  CHECK(named("fp8-32x4096").kv_bytes() == 256U << 20);
  CHECK(named("window-4096").kv_bytes() == named("8x4096").kv_bytes());
  CHECK(named("forks-16").kv_bytes() == (16384 + 16 * 64) * 4096);
  CHECK(named("extend-2048").flops() == uint64_t{4} * 32 * 128 * (2048 * 14336 + 2048 * 2049 / 2));
  for (const Case& shape : select_cases(std::vector<std::string>{"gpu"})) {
    CHECK((shape.layers() - 1) * shape.kv_bytes() >= 400'000'000);
  }
}

TEST_CASE("A pattern that selects nothing is an error") {
  CHECK_THROWS_WITH(named("8x16"), ContainsSubstring("no case or group matches '8x16'"));
  CHECK_THROWS_WITH(named("("), ContainsSubstring("not a regular expression"));
}

}  // namespace
}  // namespace attnd::bench
