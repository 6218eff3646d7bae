// Late positions, which the backend reads when the step runs; streams; and waiting for a limited time.
#include <numeric>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

Pages pages_from(PageId first, uint32_t count) {
  Pages pages(count);
  std::iota(pages.rbegin(), pages.rend(), first);
  return pages;
}

// Sequences 0, 1, ... each fill `context` slots of the scheduler's pages. The first `shared` pages are common to them.
void fill_rows(Scheduler& scheduler, uint32_t rows, uint32_t context, uint32_t shared = 0) {
  const uint32_t entries = context / scheduler.model().cache().page_size;
  for (uint32_t row = 0; row < rows; ++row) {
    Pages table = pages_from(row * entries, entries);
    std::ranges::copy(pages_from(entries - shared, shared), table.begin());
    scheduler.fill(row, context, 0, table);
  }
}

// Hides the rows' positions from the host, which sees only the highest that they may have.
class Late {
 public:
  Late(Engine& engine, const std::vector<int32_t>& positions, uint32_t highest)
      : values_(engine.allocate(Memory::kDevice, positions.size() * sizeof(int32_t))) {
    values_.write(std::as_bytes(std::span(positions)));
    for (const int32_t position : positions) {
      bounds_.push_back({.sequence = rows_.size(), .position = highest});
      rows_.push_back({.sequence = rows_.size(), .position = static_cast<uint32_t>(position)});
    }
  }

  const Rows& rows() const { return rows_; }

  void operator()(Step& step) const {
    step.rows = bounds_;
    step.late_positions = {{reinterpret_cast<const int32_t*>(values_.bytes().data()), bounds_.size()}};
    step.stream = CudaStream{};
  }

 private:
  Buffer values_;
  Rows rows_;
  std::vector<Row> bounds_;
};

void step_late(Scheduler& scheduler, const std::vector<int32_t>& positions, uint32_t context, const Call& call = {}) {
  CAPTURE(positions);
  const Late late(scheduler.engine(), positions, context - 1);
  REQUIRE(scheduler.try_submit(late.rows(), call, std::cref(late)) == "accepted");
  scheduler.finish();
}

TEST_CASE("a late position is right wherever the table covers it", "[late]") {
  constexpr uint32_t kContext = 2048;
  Setup setup = GENERATE(Setup{}, Setup{.head_dim = 256, .dtype = DType::kF16}, Setup{.dtype = DType::kFP8},
                         Setup{.page_size = 1}, Setup{.batch_invariant = true}, Setup{.park_after = 0ns});
  setup.scheduler_pages = setup.pages;
  Scheduler scheduler(setup);
  fill_rows(scheduler, 3, kContext);
  for (const std::vector<int32_t>& positions :
       {std::vector{0, 1, 2047}, {15, 16, 17}, {63, 64, 127}, {128, 129, 1000}, {1919, 1920, 2046}}) {
    step_late(scheduler, positions, kContext);
  }
  step_late(scheduler, {700, 0, 2047}, kContext, {.mode = Mode::kAttendOnly});
  step_late(scheduler, {5, 1500, 256}, kContext, {.options = {.softcap = 5, .inv_freq = frequencies(16)}});
  scheduler.check_cache();
}

TEST_CASE("late rows may share their first pages, and have more heads than a narrow item", "[late][short]") {
  const auto [shared, group] = GENERATE(std::pair(4U, 4U), std::pair(0U, 96U), std::pair(0U, 4U));
  Scheduler scheduler({.kv_heads = 1, .scheduler_pages = 64, .park_after = 0ns});
  fill_rows(scheduler, 2, 512, shared);
  step_late(scheduler, {64, 300}, 512, {.group = group});
  step_late(scheduler, {511, 130}, 512, {.group = group});
  scheduler.check_cache();
}

TEST_CASE("a late position outside the table writes nothing, and is reported", "[late][short]") {
  const int32_t stray = GENERATE(-1, 512, INT32_MAX, INT32_MIN);
  Scheduler scheduler({.scheduler_pages = 64, .park_after = 0ns});
  fill_rows(scheduler, 2, 512, GENERATE(0, 4));

  // Row 0 writes what the cache holds already, so any change is the stray row's.
  const Values ones = scheduler.uniform({1, 1});
  scheduler.step({{0, 100}}, {.mode = Mode::kAppendOnly, .data = {{}, slice(ones, 2, 0), slice(ones, 2, 0)}});
  const Tensor tensor{DType::kF32, {2, 2, 64}, std::as_bytes(std::span(ones))};
  for (const int32_t position : {stray, 100}) {
    const Late late(scheduler.engine(), {100, position}, 511);
    Step step{.q = tensor};
    if (position == stray) step.k = step.v = tensor;
    late(step);
    Pending pending = scheduler.engine().submit(scheduler.handle(), step).value();
    CHECK(pending.wait().stray_row == (position == stray ? std::optional(1U) : std::nullopt));
  }
  scheduler.check_cache();
}

TEST_CASE("late positions are refused for steps that the host must plan by position", "[late][refusals]") {
  Scheduler scheduler({.scheduler_pages = 64});
  fill_rows(scheduler, 1, 64);
  scheduler.fill(1, 10);
  const Late one(scheduler.engine(), {3}, 63);
  const Late beyond(scheduler.engine(), {3}, 64);
  const auto positions_only = [&](Step& step) {
    const auto rows = step.rows;
    one(step);
    step.rows = rows;
  };
  CHECK(scheduler.refusal({{0, 3}}, {.options = {.window = 8}}, std::cref(one)) == "malformed");
  CHECK(scheduler.refusal({{0, 3}}, {.mode = Mode::kAppendOnly}, std::cref(one)) == "malformed");
  CHECK(scheduler.refusal({{0, 3, 2}}, {}, positions_only) == "malformed");
  CHECK(scheduler.refusal({{0, 3}, {2, 0}}, {}, positions_only) == "malformed");
  CHECK(scheduler.refusal({{1, 10}}, {}, positions_only) == "malformed");
  CHECK(scheduler.refusal({{0, 3}}, {}, std::cref(beyond)) == "bad-position");
}

TEST_CASE("steps in a stream and steps in none keep their order", "[late][parking]") {
  Scheduler scheduler({.park_after = GENERATE(0ns, std::chrono::nanoseconds(1ms))});
  for (uint32_t position = 0; position < 60; ++position) {
    const auto sometimes_in_a_stream = [&](Step& step) {
      if (position % 20 < 12) step.stream = CudaStream{};
    };
    REQUIRE(scheduler.try_submit({{0, position}}, {}, sometimes_in_a_stream) == "accepted");
  }
  scheduler.check_cache();
}

TEST_CASE("wait_for returns at its limit, and says whether the step is over", "[lifecycle]") {
  Scheduler scheduler({.park_after = GENERATE(0ns, std::chrono::nanoseconds(50ms))});
  scheduler.fill(0, 5);
  auto hold = std::make_optional<Hold>(scheduler.engine());
  Pending pending = scheduler.engine().read_cache(scheduler.handle(), {.tokens = 5}).value();
  CHECK_FALSE(pending.wait_for(0ns));
  CHECK_FALSE(pending.wait_for(5ms));
  hold.reset();
  CHECK(pending.wait_for(std::chrono::nanoseconds::max()));
  CHECK(pending.wait().k_rd->shape[0] == 5);
}

}  // namespace
}  // namespace attnd::testing
