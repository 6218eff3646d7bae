// What lets a client keep several engines alike: truncating, reserving, and renaming.
#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

std::string truncate(Scheduler& s, uint32_t layer, const std::vector<SequenceId>& sequences,
                     const std::vector<uint32_t>& lengths) {
  s.finish();
  const auto result = s.engine().truncate(s.handle(), {layer, sequences, lengths});
  for (size_t i = 0; result.ok() && i < sequences.size(); ++i) {
    s.model().append({sequences[i], lengths[i], 0}, layer, {}, {});
  }
  return outcome(result);
}

// For an append to the default cache.
std::string reserve(Scheduler& s, const Row& row) {
  const Tensor outline{DType::kBF16, {row.tokens, 2, 64}};
  return outcome(s.engine().reserve(s.handle(), Step{.rows = {&row, 1}, .k = outline, .v = outline}));
}

TEST_CASE("A truncation frees the pages that no layer or fork still uses", "[pages][undoing]") {
  Scheduler s({.layers = 2, .pages = 12});
  s.fill(1, 110);
  s.fill(1, 50, 1);
  s.fork(1, {2}, 20);
  CHECK(truncate(s, 0, {1}, {17}) == "accepted");
  CHECK(s.free_pages() == 8);
  CHECK(truncate(s, 1, {1, 2}, {0, 20}) == "accepted");
  CHECK(s.free_pages() == 10);
  CHECK(s.lengths() == Lengths{{1, {17, 0}}, {2, {20, 20}}});
  s.step({{1, 17, 40}, {2, 20}});
  s.check_cache();
}

TEST_CASE("Steps after a truncation see the new tokens in the new pages", "[look-ahead][undoing]") {
  Scheduler s({.layers = 2});
  for (const uint32_t layer : {0, 1}) s.fill(1, 1024, layer);
  for (uint32_t round = 0; round < 8; ++round) {
    for (const uint32_t layer : {0, 1}) s.step({{1, 1024}}, {.layer = layer});
    for (const uint32_t layer : {0, 1}) REQUIRE(truncate(s, layer, {1}, {1000}) == "accepted");
    s.fill(2 + round, 20);  // takes the freed pages
    for (const uint32_t layer : {0, 1}) s.step({{1, 1000, 24}}, {.layer = layer});
  }
  s.check_cache();
}

TEST_CASE("A truncation is refused whole", "[refusals][undoing]") {
  Scheduler s({.pages = 12, .scheduler_pages = 1});
  s.step({{1, 0, 20}, {2, 0, 5}, paged(3, 0, 1, {0})});
  CHECK(truncate(s, 1, {1}, {0}) == "malformed");
  CHECK(truncate(s, 0, {1, 2}, {0}) == "malformed");
  CHECK(truncate(s, 0, {1, 1}, {0, 0}) == "malformed");
  CHECK(truncate(s, 0, {1, 9, 3}, {0, 0, 0}) == "malformed");
  CHECK(truncate(s, 0, {1, 2, 9}, {0, 6, 0}) == "no-sequence");
  CHECK(truncate(s, 0, {1, 2}, {0, 6}) == "bad-position");
  CHECK(s.lengths() == Lengths{{1, {20}}, {2, {5}}, {3, {}}});
}

TEST_CASE("A reservation keeps pages and slots from other names until its step", "[pages][undoing]") {
  Scheduler s({.pages = 5, .limits = {.sequences = 2}});
  Scheduler other(s, "other");
  CHECK(reserve(s, {.sequence = 1, .position = 1, .tokens = 1}) == "no-sequence");
  CHECK(reserve(s, {.sequence = 1, .tokens = 81}) == "no-pages");
  CHECK(reserve(s, {.sequence = 1, .tokens = 80}) == "accepted");
  CHECK(reserve(s, {.sequence = 1, .tokens = 48}) == "accepted");
  CHECK(s.free_pages() == 2);
  CHECK(s.lengths().empty());
  CHECK(other.refusal({{1, 0, 33}}) == "no-pages");
  CHECK(other.refusal({{1, 0}, {2, 0}}) == "no-slots");
  other.step({{1, 0, 32}});
  CHECK(s.step({{1, 0, 17}}).free_pages == 1);
}

TEST_CASE("What a truncation frees joins the reservation", "[pages][undoing]") {
  Scheduler s({.pages = 4});
  Scheduler other(s, "other");
  s.fill(1, 64);
  CHECK(reserve(s, {.sequence = 1, .position = 8, .tokens = 56, .rewind = true}) == "accepted");
  CHECK(truncate(s, 0, {1}, {8}) == "accepted");
  CHECK(other.refusal({{1, 0}}) == "no-pages");
  s.step({{1, 8, 56}});
}

TEST_CASE("A reservation outlasts a handle, and ends when it is cancelled or its name is closed", "[names][undoing]") {
  Scheduler s({.pages = 4});
  CHECK(reserve(s, {.sequence = 1, .tokens = 64}) == "accepted");
  s.reopen();
  CHECK(s.free_pages() == 0);
  const bool closes = GENERATE(false, true);
  CHECK(outcome(closes ? s.engine().close(s.handle()) : s.engine().reserve(s.handle(), std::nullopt)) == "accepted");
  CHECK(s.free_pages() == 4);
}

TEST_CASE("A name can take the place of one that has no sequences", "[names][undoing]") {
  Scheduler s({.pages = 12, .scheduler_pages = 1});
  Scheduler empty(s, "empty"), busy(s, "busy");
  s.step({{1, 0, 20}, paged(3, 0, 1, {0})});
  s.fork(1, {2});
  busy.fill(1, 1);
  CHECK(outcome(s.engine().rename(s.handle(), "")) == "malformed");
  CHECK(outcome(s.engine().rename(s.handle(), "busy")) == "sequence-exists");
  CHECK(outcome(s.engine().rename(s.handle(), "test")) == "accepted");
  CHECK(outcome(s.engine().rename(s.handle(), "empty", 1h, 77)) == "accepted");
  CHECK(outcome(s.engine().list_sequences(empty.handle())) == "stale-handle");
  s.step({{2, 20}});

  const std::vector<NameInfo> names = s.engine().list_names();
  REQUIRE(names.size() == 2);
  CHECK(names[0].name == "busy");
  CHECK(names[1].name == "empty");
  CHECK(names[1].lease == 1h);
  CHECK(names[1].tag == 77);
  CHECK(names[1].sequences == 3);
  CHECK(names[1].scheduler_sequences == 1);
  CHECK(names[1].pages == 4);
  CHECK_FALSE(s.engine().open("test").value().resumed);
}

}  // namespace
}  // namespace attnd::testing
