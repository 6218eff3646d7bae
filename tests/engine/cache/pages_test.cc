// The engine's pages, the scheduler's, and forks.
#include <cmath>
#include <numeric>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

TEST_CASE("The scheduler's pages start as zeros", "[pages][scheduler-pages]") {
  Scheduler s({.layers = 2, .pages = 8, .scheduler_pages = 4});
  CHECK(s.step({paged(1, 63, 1, {0, 1, 2, 3})}, {.mode = Mode::kAttendOnly, .layer = 1}).out == s.uniform({0}, 4));
  check_close(s.mean({{1, 39}}, {80}), {2});
  CHECK(s.free_pages() == 4);
  s.check_cache();
}

TEST_CASE("A table changes by deltas, and may share and repeat pages", "[pages][scheduler-pages]") {
  Scheduler s({.layers = 2, .page_size = 4, .pages = 8, .scheduler_pages = 8});
  s.fill(1, 8, 0, Pages{6, 2});
  s.step({paged(1, 8, 1, {1}, 2), paged(2, 8, 1, {6, 2, 4})});
  s.step({{1, 9}, paged(2, 4, 2, {7}, 1), paged(3, 12, 1, {2, 2, 6, 0})});
  s.step({{1, 3}, {2, 7}}, {.layer = 1});
  s.step({paged(3, 7, 1, {}, 2)}, {.mode = Mode::kAttendOnly});
  s.check_cache();

  std::vector<uint32_t> entries;
  for (const SequenceInfo& info : s.engine().list_sequences(s.handle()).value()) entries.push_back(info.pages);
  CHECK(entries == std::vector<uint32_t>{3, 2, 2});
  CHECK(s.lengths() == Lengths{{1, {}}, {2, {}}, {3, {}}});
}

TEST_CASE("All of a step's appends land before any row attends", "[pages][scheduler-pages][short]") {
  Scheduler s({.pages = 200, .scheduler_pages = 200});
  check_close(s.mean({paged(1, 1, 1, {0}), paged(2, 0, 1, {0})}, {9, 3}), {6, 3});

  // Each row writes a slot that the rows before it read.
  Rows rows;
  const Pages table = s.random().permutation(200);
  for (uint32_t i = 0; i < 12; ++i) rows.push_back(paged(10 + i, 3100 - 250 * i, 1, table));
  s.step(rows, {.options = {.scale = 0}});
}

TEST_CASE("A row sees its own new token wherever its table repeats that page", "[pages][scheduler-pages]") {
  Scheduler s({.pages = 1, .scheduler_pages = 1});
  // Slot 15 of the one page is 100 of the row's 1,600 positions.
  check_close(s.mean({paged(1, 1599, 1, Pages(100, 0))}, {32}), {2});
}

TEST_CASE("NaN in the scheduler's unused slots and entries has no effect", "[pages][scheduler-pages][nan]") {
  const uint32_t page_size = GENERATE(1, 16);
  const uint32_t pages = 512 / page_size;
  Scheduler s({.page_size = page_size, .pages = pages, .scheduler_pages = pages});
  const Values nan = s.uniform(Values(512, NAN));
  const Pages table = s.random().permutation(pages);
  s.step({paged(1, 0, 512, table)}, {.mode = Mode::kAppendOnly, .data = {.k = nan, .v = nan}});
  s.step({{1, 0, 70}});
  s.step({{1, 70}});
  s.step({{1, 208, 92}}, {.mode = Mode::kAppendOnly});
  s.step({{1, 300}}, {.options = {.window = 93}});
}

TEST_CASE("A rewind frees the pages that no layer still uses", "[pages][rewind]") {
  Scheduler s({.layers = 2, .pages = 10});
  s.fill(1, 110);
  s.fill(1, 50, 1);
  CHECK(s.step({rewound(1, 17)}).free_pages == 6);
  CHECK(s.step({rewound(1, 0)}, {.layer = 1}).free_pages == 8);
  CHECK(s.lengths() == Lengths{{1, {18, 1}}});
  s.check_cache();
}

TEST_CASE("Release frees pages, and ignores unknown and repeated ids", "[pages]") {
  Scheduler s({.pages = 10});
  s.fill_each({33, 16});
  CHECK(s.release({0, 77, 0}) == 9);
  CHECK(s.release({}) == 9);
  s.step({{0, 0}, {1, 16}});
  CHECK(s.lengths() == Lengths{{0, {1}}, {1, {17}}});
}

TEST_CASE("A shared page is copied on its first write", "[fork][literal][short]") {
  Scheduler s({.pages = 4});
  s.mean({{1, 0, 3}}, {1, 1, 1});
  s.fork(1, {2});
  CHECK(s.free_pages() == 3);
  check_close(s.mean({{2, 3}}, {9}), {3});
  check_close(s.mean({{1, 3}}, {5}), {2});
  check_close(s.mean({{2, 4}}, {8}), {4});
  CHECK(s.free_pages() == 2);
}

TEST_CASE("Samples diverge from a prompt and outlive it", "[fork][layers]") {
  Scheduler s({.layers = 3, .dtype = GENERATE(DType::kBF16, DType::kFP8), .pages = 150});
  for (const uint32_t layer : {0, 1, 2}) s.fill(100, 1210, layer);
  std::vector<SequenceId> samples(16);
  std::iota(samples.begin(), samples.end(), 0);
  s.fork(100, samples);
  CHECK(s.release({100}) == 150 - 76);

  for (uint32_t position = 1210; position < 1218; ++position) {
    Rows rows;
    for (const SequenceId sample : samples) rows.push_back({sample, position});
    for (const uint32_t layer : {1, 0, 2}) s.submit(rows, {.layer = layer});
    s.finish();
  }
  CHECK(s.free_pages() == 150 - 75 - 2 * 16);
  s.check_cache();
  CHECK(s.release(samples) == 150);
}

TEST_CASE("The last holder of a page writes in place", "[fork]") {
  Scheduler s({.pages = 2});
  s.fill(1, 7);
  s.fork(1, {2, 3});
  CHECK(s.refusal({{1, 7}, {2, 7}, {3, 7}}) == "no-pages");
  s.release({2});
  CHECK(s.step({{1, 7}, {3, 7}}).free_pages == 0);
  s.check_cache();
}

TEST_CASE("A fork of a prefix hides the rest", "[fork]") {
  Scheduler s({.pages = 20});
  s.fill(1, 90);
  s.fork(1, {2}, 41);
  s.fork(2, {3}, 32);
  s.fork(1, {4}, 0);
  CHECK(s.lengths() == Lengths{{1, {90}}, {2, {41}}, {3, {32}}, {4, {0}}});
  CHECK(s.step({{1, 90}, {2, 41, 30}, {3, 32}, {4, 0}}).free_pages == 20 - 6 - 3 - 1 - 1);
  s.check_cache();
}

TEST_CASE("A rewind into shared pages leaves the other holders as they were", "[fork][rewind]") {
  Scheduler s({.layers = 2, .pages = 30});
  s.fill(1, 100);
  s.fill(1, 60, 1);
  s.fork(1, {2, 3});
  s.step({rewound(1, 20, 40), rewound(2, 25)});
  s.step({{3, 60, 50}}, {.layer = 1});
  s.check_cache();
  s.release({3, 1});
  s.check_cache();
  CHECK(s.release({2}) == 30);
}

}  // namespace
}  // namespace attnd::testing
