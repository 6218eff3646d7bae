// Random calls on a small pool, in which each slot holds the number of the append that wrote it.
#include "attnd/runtime/cache/sequence_table.h"

#include <algorithm>
#include <map>
#include <set>

#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kLayers = 2;
constexpr uint32_t kSchedulerPages = 3;
constexpr uint32_t kOwnPages = 24;
constexpr uint32_t kIds = 8;

CacheConfig sized(CacheConfig cache) {
  cache.bytes = cache.pages * LayerGroups(cache).slab_bytes();
  return cache;
}

class Traffic {
 public:
  Traffic(uint32_t page_size, uint64_t seed)
      : cache_{.layers = kLayers,
               .page_size = page_size,
               .pages = kSchedulerPages + kOwnPages,
               .scheduler_pages = kSchedulerPages},
        keeper_(sized(cache_), {}),
        random_(seed),
        pool_(cache_.pages, Layers(kLayers, std::vector<uint32_t>(page_size))) {}

  void call() {
    const uint32_t choice = random_.between(0, 9);
    if (choice < 7) return append();
    if (choice < 9) return fork();
    const SequenceId id = random_.between(0, kIds - 1);
    keeper_.release(sequences_, id);
    expected_.erase(id);
  }

  // A page with two owners would show as one sequence's append in another, and a lost page in the count.
  void check() const {
    std::set<PageId> held;
    std::map<SequenceId, Layers> found;
    for (const auto& [id, sequence] : sequences_) {
      held.insert(sequence.tables[0].held().begin(), sequence.tables[0].held().end());
      const uint32_t longest = std::ranges::max(sequence.lengths);
      REQUIRE(sequence.tables[0].size() == (longest + cache_.page_size - 1) / cache_.page_size);
      Layers& layers = found[id] = Layers(kLayers);
      for (uint32_t layer = 0; layer < kLayers; ++layer) {
        for (uint32_t position = 0; position < sequence.lengths[layer]; ++position) {
          layers[layer].push_back(pool_.at(page_of(id, position))[layer][position % cache_.page_size]);
        }
      }
    }
    REQUIRE((found == expected_));
    REQUIRE(held.size() + keeper_.free_pages() == kOwnPages);
    REQUIRE((held.empty() || *held.begin() >= kSchedulerPages));
  }

  uint32_t free_pages_after_releasing_all() {
    keeper_.release_all(sequences_);
    return keeper_.free_pages();
  }

  uint32_t copies = 0;
  uint32_t refusals = 0;

 private:
  using Layers = std::vector<std::vector<uint32_t>>;

  PageId page_of(SequenceId id, uint32_t position) const {
    return sequences_.at(id).tables[0].pages[position / cache_.page_size];
  }

  Row any_append(SequenceId id, uint32_t layer) {
    const uint32_t length = expected_.contains(id) ? expected_[id][layer].size() : 0;
    const bool rewind = random_.between(0, 3) == 0;
    return {id, rewind ? random_.between(0, length) : length, random_.between(1, 2 * cache_.page_size), rewind};
  }

  void append() {
    const uint32_t layer = random_.between(0, kLayers - 1);
    std::vector<Row> rows;
    for (const uint32_t id : random_.permutation(kIds)) {
      if (random_.between(0, 2) == 0) rows.push_back(any_append(id, layer));
    }
    const Step step{.layer = layer, .rows = rows, .k = Tensor{}, .v = Tensor{}};
    if (const Objection objection = keeper_.check(sequences_, step)) {
      REQUIRE(objection->reason == Reason::kNoPages);
      ++refusals;
      return;
    }

    // Blocks copy pages all at once, so no copy may write a page that another reads.
    const Copies made = keeper_.apply(sequences_, step);
    const std::vector<PageCopy> page_copies = made.pages.empty() ? std::vector<PageCopy>() : made.pages[0];
    for (const PageCopy copy : page_copies) {
      REQUIRE(std::ranges::count(page_copies, copy.to, &PageCopy::from) == 0);
      pool_.at(copy.to) = pool_.at(copy.from);
      ++copies;
    }
    for (const Row& row : rows) {
      std::vector<uint32_t>& tokens = expected_.try_emplace(row.sequence, kLayers).first->second[layer];
      tokens.resize(row.position);
      for (uint32_t position = row.position; position < row.position + row.tokens; ++position) {
        tokens.push_back(++appends_);
        pool_.at(page_of(row.sequence, position))[layer][position % cache_.page_size] = appends_;
      }
    }
  }

  void fork() {
    const std::vector<uint32_t> ids = random_.permutation(kIds);
    if (!expected_.contains(ids[0])) return;
    Layers child = expected_[ids[0]];
    std::optional<uint32_t> length;
    if (random_.between(0, 1) == 0) {
      length = random_.between(0, std::min(child[0].size(), child[1].size()));
      for (auto& tokens : child) tokens.resize(*length);
    }
    std::vector<SequenceId> targets;
    for (const uint32_t id : std::span(ids).subspan(1, 3)) {
      if (expected_.try_emplace(id, child).second) targets.push_back(id);
    }
    const uint32_t free_before = keeper_.free_pages();
    REQUIRE(!keeper_.check_fork(sequences_, ids[0], targets, length));
    keeper_.fork(sequences_, ids[0], targets, length);
    REQUIRE(keeper_.free_pages() == free_before);
  }

  CacheConfig cache_;
  SequenceKeeper keeper_;
  SequenceTable sequences_;
  reference::Random random_;
  std::vector<Layers> pool_;  // by page
  std::map<SequenceId, Layers> expected_;
  uint32_t appends_ = 0;
};

TEST_CASE("No page is lost or owned twice under appends, forks, rewinds and releases", "[sequences]") {
  const uint32_t page_size = GENERATE(1, 4, 16);
  const uint64_t seed = GENERATE(1, 2, 3);
  Traffic traffic(page_size, seed);
  for (uint32_t call = 0; call < 2000; ++call) {
    CAPTURE(page_size, seed, call);
    traffic.call();
    traffic.check();
  }
  CHECK(traffic.copies > 0);
  CHECK(traffic.refusals > 0);  // the pool has been full
  CHECK(traffic.free_pages_after_releasing_all() == kOwnPages);
}

}  // namespace
}  // namespace attnd::testing
