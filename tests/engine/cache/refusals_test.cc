// A refusal has the contract's reason, and changes nothing.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

const Call kAttend{.mode = Mode::kAttendOnly};

// Cuts one dimension of a tensor short, and its data to match.
void shrink(std::optional<Tensor>& tensor, int dimension, uint32_t size) {
  tensor->data = tensor->data.first(tensor->data.size() / tensor->shape[dimension] * size);
  tensor->shape[dimension] = size;
}

TEST_CASE("Steps with bad tensors are malformed", "[refusals]") {
  Scheduler s;
  s.fill(1, 5);
  const std::map<std::string, Edit> edits = {
      {"k without v", [](Step& step) { step.v.reset(); }},
      {"v without k", [](Step& step) { step.k.reset(); }},
      {"no tensor", [](Step& step) { step.q = step.k = step.v = std::nullopt; }},
      {"too few bytes", [](Step& step) { step.v->data = step.v->data.subspan(2); }},
      {"too many bytes", [](Step& step) { step.k->data = step.q->data; }},
      {"mixed dtypes", [](Step& step) { step.k->dtype = DType::kF16; }},
      {"no dtype", [](Step& step) { step.q->dtype = step.k->dtype = step.v->dtype = DType::kUnspecified; }},
      {"FP8 output", [](Step& step) { step.output_dtype = DType::kFP8; }},
      {"unknown output dtype", [](Step& step) { step.output_dtype = DType{99}; }},
      {"fewer tokens than the rows", [](Step& step) { shrink(step.q, 0, 1); }},
      {"q heads that are no multiple", [](Step& step) { shrink(step.q, 1, 3); }},
      {"no q heads", [](Step& step) { shrink(step.q, 1, 0); }},
      {"too few K/V heads", [](Step& step) { shrink(step.k, 1, 1); }},
      {"another head dim", [](Step& step) { shrink(step.q, 2, 32); }},
      {"scales on a 16-bit cache", [](Step& step) { step.cache_scales = CacheScales{}; }},
      {"a misaligned tensor",
       [](Step& step) {
         step.k->data = {step.k->data.data() + 2, step.k->data.size()};
       }},
      {"a short destination", [](Step& step) { step.destinations->out = step.destinations->out.subspan(16); }},
      {"a missing destination", [](Step& step) { step.destinations->lse = {}; }},
      {"destinations in host memory", [](Step& step) { step.destinations->memory = Memory::kHost; }}};
  const Call in_place{.inputs_in = Memory::kMapped, .outputs_in = Memory::kMapped};
  for (const auto& [fault, edit] : edits) {
    INFO(fault);
    CHECK(s.refusal({{1, 5, 2}}, in_place, edit) == "malformed");
  }
  s.step({{1, 5, 2}}, in_place);
}

TEST_CASE("Steps with bad rows are malformed", "[refusals]") {
  Scheduler s({.scheduler_pages = 8});
  s.fill(1, 5);
  s.fill(2, 5, 0, Pages{0});
  const std::map<std::string, Rows> steps = {{"a sequence twice", {{1, 5}, {1, 6}}},
                                             {"padding that rewinds", {{1, 5}, rewound(3, 0, 0)}},
                                             {"padding with a table", {{1, 5}, paged(3, 0, 0, {})}},
                                             {"padding with a rope position", {{.tokens = 0, .rope_position = 0}}},
                                             {"a page that is not the scheduler's", {paged(3, 0, 1, {1, 8})}},
                                             {"one slot from two rows", {{2, 5}, paged(3, 4, 2, {0})}},
                                             {"one slot twice from one row", {paged(3, 0, 17, {4, 4})}},
                                             {"a table for the engine's pages", {paged(1, 5, 1, {1})}},
                                             {"a rewind in the scheduler's pages", {rewound(2, 3)}}};
  for (const auto& [fault, rows] : steps) {
    INFO(fault);
    CHECK(s.refusal(rows) == "malformed");
  }
  CHECK(s.refusal({rewound(1, 2)}, kAttend) == "malformed");
  CHECK(s.refusal({{1, 5}}, {.layer = 1}) == "malformed");
  s.check_cache();
}

TEST_CASE("Steps with bad options are malformed", "[refusals][options]") {
  Scheduler s;
  for (const Options& options : std::vector<Options>{{.scale = NAN},
                                                     {.scale = -INFINITY},
                                                     {.softcap = -1},
                                                     {.softcap = INFINITY},
                                                     {.sinks = Values(2)},
                                                     {.sinks = Values(8, -INFINITY)},
                                                     {.inv_freq = Values(33)},
                                                     {.inv_freq = {1, NAN}},
                                                     {.inv_freq = {1}, .magnitude = INFINITY}}) {
    INFO(to_text({}, {.options = options}));
    CHECK(s.refusal({{1, 0}}, {.options = options}) == "malformed");
  }
}

TEST_CASE("An FP8 cache needs positive, finite scales", "[refusals][fp8]") {
  Scheduler s({.dtype = DType::kFP8});
  s.fill(1, 5);
  for (const auto& scales : std::vector<std::optional<CacheScales>>{std::nullopt, CacheScales{0, 1}, CacheScales{1, -1},
                                                                    CacheScales{NAN, 1}, CacheScales{1, INFINITY}}) {
    CHECK(s.refusal({{1, 5}}, {}, [&](Step& step) { step.cache_scales = scales; }) == "malformed");
    CHECK(outcome(s.engine().read_cache(s.handle(), {1, 0, 0, 5, scales})) == "malformed");
  }
}

TEST_CASE("One row out of place refuses its whole step", "[refusals]") {
  Scheduler s({.layers = 2, .scheduler_pages = 8});
  s.fill(1, 5);
  s.fill(2, 5, 0, Pages{0});
  s.fill(3, 16);
  for (const TestRow& row : Rows{{1, 6}, {1, 4}, {1, 0}, rewound(1, 6), {2, 16}, {2, 10, 7}, paged(2, 5, 1, {1}, 2)}) {
    INFO(to_text(row));
    CHECK(s.refusal({{8, 0}, {3, 16}, paged(9, 0, 1, {5}), row}) == "bad-position");
  }
  CHECK(s.refusal({{1, 5}}, {.layer = 1}) == "bad-position");
  CHECK(s.refusal({{1, 3, 3}}, kAttend) == "bad-position");
  CHECK(s.refusal({rewound(3, 2), {7, 3}}) == "no-sequence");
  CHECK(s.refusal({{7, 0}}, kAttend) == "no-sequence");
  s.check_cache();
}

TEST_CASE("A step is repeated only with rewind", "[refusals][rewind][literal]") {
  Scheduler s;
  s.mean({{1, 0, 2}}, {1, 4});
  CHECK(s.refusal({{1, 1}}) == "bad-position");
  check_close(s.mean({rewound(1, 1)}, {4}), {2.5});
}

TEST_CASE("Bad reads and forks are refused", "[refusals][read][fork]") {
  Scheduler s({.layers = 2, .scheduler_pages = 1});
  s.fill(1, 9);
  s.fill(1, 4, 1);
  s.fill(2, 5, 0, Pages{0});

  const auto read = [&](const CacheRead& what) { return outcome(s.engine().read_cache(s.handle(), what)); };
  CHECK(read({.sequence = 1, .layer = 2, .tokens = 1}) == "malformed");
  CHECK(read({.sequence = 1, .tokens = 1, .output_dtype = DType::kFP8}) == "malformed");
  CHECK(read({.sequence = 1, .position = ~0U, .tokens = 2}) == "over-limit");
  CHECK(read({.sequence = 3, .tokens = 1}) == "no-sequence");
  CHECK(read({.sequence = 1, .layer = 1, .position = 2, .tokens = 3}) == "bad-position");
  CHECK(read({.sequence = 2, .tokens = 17}) == "bad-position");

  const auto fork = [&](SequenceId source, std::vector<SequenceId> targets, std::optional<uint32_t> length = {}) {
    return outcome(s.engine().fork(s.handle(), source, targets, length));
  };
  CHECK(fork(1, {3, 3}) == "malformed");
  CHECK(fork(2, {3}) == "malformed");
  CHECK(fork(4, {1}) == "no-sequence");
  CHECK(fork(1, {3, 2}, 99) == "sequence-exists");
  CHECK(fork(1, {1}) == "sequence-exists");
  CHECK(fork(1, {3}, 5) == "bad-position");
  CHECK(s.lengths() == Lengths{{1, {9, 4}}, {2, {}}});
}

TEST_CASE("A full pool refuses the whole step, until something is released", "[refusals][pages]") {
  Scheduler s({.pages = 3});
  const Rows rows = s.fill_each({16, 16});
  CHECK(s.refusal(rows) == "no-pages");
  CHECK(s.refusal({rewound(0, 3, 30)}) == "no-pages");
  s.check_cache();
  s.release({1});
  CHECK(s.step({rows[0], {5, 0}}).free_pages == 0);
}

TEST_CASE("A call with several faults gets the first reason", "[refusals]") {
  Scheduler s({.pages = 2, .limits = {.tokens = 40, .sequences = 2}});
  s.fill_each({5, 5});
  s.engine().drain();
  const uint64_t steps_before = s.engine().statistics().steps;
  // Each row adds a fault that comes before all those so far.
  Rows rows = {{0, 5}};
  CHECK(s.try_submit(rows) == "draining");
  const std::pair<TestRow, const char*> additions[] = {{{2, 0}, "no-pages"},
                                                       {{1, 9}, "bad-position"},
                                                       {{3, 1}, "no-sequence"},
                                                       {{4, 0, 40}, "over-limit"},
                                                       {rewound(5, 0, 0), "malformed"}};
  for (const auto& [row, reason] : additions) {
    rows.push_back(row);
    CHECK(s.try_submit(rows) == reason);
  }
  CHECK(s.engine().statistics().steps == steps_before);
}

TEST_CASE("A stale handle comes after faults in the call, and before faults of state", "[refusals]") {
  Scheduler s({.limits = {.tokens = 40}});
  s.engine().close(s.handle()).value();
  CHECK(s.try_submit({{1, 0}}, {.layer = 1}) == "malformed");
  CHECK(s.try_submit({{1, 0, 41}}) == "over-limit");
  CHECK(s.try_submit({{1, 7}}) == "stale-handle");
}

TEST_CASE("A refusal names the field and the value", "[refusals]") {
  Scheduler s;
  const Result<Pending> result = s.engine().read_cache(s.handle(), {.layer = 37});
  REQUIRE_FALSE(result.ok());
  CHECK_THAT(result.refusal().message, ContainsSubstring("layer") && ContainsSubstring("37"));
}

}  // namespace
}  // namespace attnd::testing
