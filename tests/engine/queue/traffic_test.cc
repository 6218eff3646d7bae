// Seeded random traffic, against a model of the contract.
#include <algorithm>
#include <set>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

// Lengths and pages as the contract counts them. A page is a number that is never used again.
struct Ledger {
  struct Sequence {
    std::vector<uint32_t> lengths;
    std::vector<uint64_t> pages;
  };

  uint32_t layers;
  uint32_t page_size;
  std::map<SequenceId, Sequence> sequences;
  uint64_t next_page = 0;

  size_t pages_for(uint32_t tokens) const { return (tokens + page_size - 1) / page_size; }

  // Whether a write copies the page or has it to itself, nobody else holds the page afterwards.
  void append(const TestRow& row, uint32_t layer) {
    Sequence& sequence = sequences[row.sequence];
    sequence.lengths.resize(layers);
    sequence.lengths[layer] = row.position + row.tokens;
    sequence.pages.resize(pages_for(std::ranges::max(sequence.lengths)));
    for (size_t i = row.position / page_size; i < pages_for(row.position + row.tokens); ++i) {
      sequence.pages[i] = next_page++;
    }
  }

  void fork(SequenceId source, SequenceId target, std::optional<uint32_t> length) {
    Sequence& child = sequences[target] = sequences.at(source);
    if (!length) return;
    child.lengths.assign(layers, *length);
    child.pages.resize(pages_for(*length));
  }

  size_t pages_in_use() const {
    std::set<uint64_t> pages;
    for (const auto& [id, sequence] : sequences) pages.insert(sequence.pages.begin(), sequence.pages.end());
    return pages.size();
  }

  Lengths lengths() const {
    Lengths lengths;
    for (const auto& [id, sequence] : sequences) lengths[id] = sequence.lengths;
    return lengths;
  }
};

class Traffic {
 public:
  Traffic(const Setup& setup, uint64_t seed)
      : setup_(setup), s_(setup), random_(seed), ledger_{setup.layers, setup.page_size} {}

  // A few calls, with none waited for.
  void burst() {
    {
      const auto hold = one_in(2) ? std::make_unique<Hold>(s_.engine()) : nullptr;
      for (uint32_t calls = random_.between(1, 16); calls > 0; --calls) {
        call();
        REQUIRE(s_.free_pages() == setup_.pages - ledger_.pages_in_use());
      }
    }
    s_.finish();
    REQUIRE(s_.lengths() == ledger_.lengths());
  }

  void finish() {
    s_.check_cache();
    CHECK(refusals_ > 0);
    CHECK(forks_ > 0);
    s_.engine().close(s_.handle()).value();
    CHECK(s_.free_pages() == setup_.pages);
  }

 private:
  static constexpr uint32_t kIds = 8;

  bool one_in(uint32_t odds) { return random_.between(1, odds) == 1; }

  uint32_t length_of(SequenceId id, uint32_t layer) const {
    return ledger_.sequences.contains(id) ? ledger_.sequences.at(id).lengths[layer] : 0;
  }

  void call() {
    const SequenceId id = random_.between(0, kIds - 1);
    const uint32_t layer = random_.between(0, setup_.layers - 1);
    switch (ledger_.sequences.contains(id) ? random_.between(0, 9) : 9) {
      case 0:
        s_.release({id});
        ledger_.sequences.erase(id);
        return;
      case 1:
      case 2: return fork(id);
      case 3: return look(id, layer);
      default: return append(layer);
    }
  }

  void fork(SequenceId source) {
    const SequenceId target = (source + random_.between(1, kIds - 1)) % kIds;
    std::optional<uint32_t> length;
    if (one_in(2)) length = random_.between(0, std::ranges::min(ledger_.sequences.at(source).lengths));
    s_.release({target});
    s_.fork(source, {target}, length);
    ledger_.fork(source, target, length);
    ++forks_;
  }

  // Reads a range, and attends from it.
  void look(SequenceId id, uint32_t layer) {
    const uint32_t length = length_of(id, layer);
    if (length == 0) return;
    const uint32_t position = random_.between(0, length - 1);
    const uint32_t tokens = random_.between(1, std::min(length - position, 40U));
    s_.read(id, layer, position, tokens);
    s_.submit({{id, position, tokens}}, {.mode = Mode::kAttendOnly, .layer = layer});
  }

  void append(uint32_t layer) {
    Rows rows;
    Ledger after = ledger_;
    const uint32_t most_tokens = one_in(2) ? 1 : one_in(2) ? 6 : 120;
    for (const uint32_t id : random_.permutation(kIds)) {
      if (!rows.empty() && !one_in(3)) continue;
      TestRow row{id, length_of(id, layer), random_.between(1, most_tokens), one_in(5)};
      if (row.rewind) row.position -= random_.between(0, one_in(3) ? row.position : std::min(row.position, 5U));
      rows.push_back(row);
      after.append(row, layer);
    }
    Call call{.mode = one_in(5) ? Mode::kAppendOnly : Mode::kBoth, .layer = layer, .group = random_.between(1, 5)};
    if (one_in(4)) call.options.window = random_.between(1, 200);
    if (one_in(4)) call.options.inv_freq = frequencies(random_.between(1, setup_.head_dim / 2));

    const bool fits = after.pages_in_use() <= setup_.pages;
    REQUIRE(s_.try_submit(rows, call) == (fits ? "accepted" : "no-pages"));
    if (fits) ledger_ = after;
    refusals_ += fits ? 0 : 1;
  }

  Setup setup_;
  Scheduler s_;
  reference::Random random_;
  Ledger ledger_;
  int refusals_ = 0;
  int forks_ = 0;
};

TEST_CASE("Random traffic keeps to the contract", "[traffic]") {
  const Setup setups[] = {{.layers = 3, .head_dim = 128, .pages = 60},
                          {.layers = 2, .head_dim = 20, .dtype = DType::kF16, .page_size = 1, .pages = 900},
                          {.layers = 2, .dtype = DType::kFP8, .page_size = 4, .pages = 250, .batch_invariant = true},
                          {.layers = 1, .kv_heads = 1, .head_dim = 256, .page_size = 64, .pages = 16}};
  const uint32_t seed = GENERATE(range(0U, 4U));
  CAPTURE(seed);
  Traffic traffic(setups[seed], seed);
  for (int i = 0; i < 50; ++i) traffic.burst();
  traffic.finish();
}

}  // namespace
}  // namespace attnd::testing
