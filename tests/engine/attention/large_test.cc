// Steps of the size that real models make.
#include <algorithm>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using reference::kTolerance;
using reference::relative_error;

// Deals shuffled pages out to rows.
class Dealer {
 public:
  Dealer(Scheduler& s, uint32_t pages) : deck_(s.random().permutation(pages)) {}

  Pages deal(size_t count) {
    Pages hand(deck_.end() - static_cast<ptrdiff_t>(count), deck_.end());
    deck_.resize(deck_.size() - count);
    return hand;
  }

 private:
  Pages deck_;
};

TEST_CASE("8 rows of 16,384 tokens decode in shuffled pages, and the new token matters", "[large][decode]") {
  constexpr uint32_t kLast = 16383;
  Scheduler s({.kv_heads = 8, .head_dim = 128, .pages = 8192, .scheduler_pages = 8192});
  Dealer dealer(s, 8192);
  Rows rows;
  for (uint32_t i = 0; i < 8; ++i) {
    s.fill(i, kLast, 0, dealer.deal(1024));
    rows.push_back({i, kLast});
  }
  const Tokens data = s.draw(8);
  const Reply reply = s.step(rows, {.data = data});

  // The check has teeth: it fails against a reference that stops a token short.
  for (const uint32_t i : {0, 7}) {
    const auto without = reference::attend(slice(data.q, 8, i), s.model().context(i, 0), kLast - 1);
    CHECK(relative_error(slice(reply.out, 8, i), without.out) > 10 * kTolerance);
  }
}

TEST_CASE("A row of 131,072 tokens is accurate under a flat softmax", "[large][decode][split][fp8]") {
  Scheduler s({.kv_heads = 1, .head_dim = 128, .dtype = GENERATE(DType::kBF16, DType::kFP8), .pages = 8192});
  const Rows rows = s.fill_each({131071});
  s.step(rows, {.group = 32});
  s.step(rows, {.options = {.scale = 0.01F}});
}

TEST_CASE("19 ragged rows extend over token-level tables", "[large][extend][softcap]") {
  constexpr uint32_t kGroup = 3;
  constexpr size_t kTokenWidth = size_t{12} * 128;
  const uint32_t most = on_gpu() ? 6165 : 200;
  reference::Random random(19);
  Rows rows;
  uint32_t slots = 0;
  for (uint32_t i = 0; i < 19; ++i) {
    rows.push_back({i, random.between(1, most), random.between(1, most)});
    slots += rows.back().position + rows.back().tokens;
  }
  Scheduler s({.kv_heads = 4,
               .head_dim = 128,
               .dtype = DType::kF16,
               .page_size = 1,
               .pages = slots + 2 * most,
               .scheduler_pages = slots,
               .limits = {.tokens = 1 << 17, .message_bytes = uint64_t{2} << 30}});

  Dealer dealer(s, slots);
  std::vector<Tokens> sequences;
  Tokens chunks;
  for (TestRow& row : rows) {
    const uint32_t length = row.position + row.tokens;
    const Tokens& all = sequences.emplace_back(s.draw(length, kGroup));
    s.step({paged(row.sequence, 0, row.position, dealer.deal(length))},
           {.mode = Mode::kAppendOnly, .data = slice(all, length, 0, row.position)});
    chunks = std::move(chunks) + slice(all, length, row.position, row.tokens);
  }

  for (const float softcap : {0.0F, 5.0F}) {
    Call call{.group = kGroup, .data = chunks, .options = {.softcap = softcap}, .skip_read_back = softcap != 0};
    const Values together = s.step(rows, std::move(call)).out;
    std::span<const float> rest = together;
    for (const TestRow& row : rows) {
      const TestRow whole{.sequence = 100, .tokens = row.position + row.tokens, .rewind = true, .unchecked = true};
      call = {
          .group = kGroup, .data = sequences[row.sequence], .options = {.softcap = softcap}, .skip_read_back = true};
      const Values alone = s.step({whole}, std::move(call)).out;
      std::vector<double> errors;
      for (size_t position = row.position; position < whole.tokens; ++position, rest = rest.subspan(kTokenWidth)) {
        const auto want = std::span(alone).subspan(position * kTokenWidth, kTokenWidth);
        errors.push_back(relative_error(rest.first(kTokenWidth), want));
      }
      const auto worst = std::ranges::max_element(errors);
      INFO(to_text(row) << ", softcap " << softcap << ", token " << worst - errors.begin());
      CHECK(*worst <= kTolerance);
    }
  }
}

TEST_CASE("Offsets reach past 16 GiB of pool", "[large][layout]") {
  if (!on_gpu()) ATTND_SKIP("a pool of 24 GiB needs the GPU");
  // A page of one layer is 64 KiB, so pages this far apart, in either layer, would collide in 32 bits.
  constexpr uint32_t kLap = 1 << 16;
  constexpr uint32_t kOwn = 64;
  Scheduler s({.layers = 2, .kv_heads = 8, .head_dim = 128, .pages = 3 * kLap, .scheduler_pages = 3 * kLap - kOwn});
  Pages table;
  for (uint32_t i = 0; i < 30; ++i) table.push_back(i % 3 * kLap + kLap - kOwn - 1 - i / 3);
  for (const uint32_t layer : {0, 1}) {
    s.step({paged(1, 0, 470, table), {2, 0, 100}}, {.layer = layer});
  }
  s.fork(2, {3});
  for (const uint32_t layer : {0, 1}) s.step({{1, 470}, {2, 100}, {3, 100}}, {.layer = layer});
  s.check_cache();
}

}  // namespace
}  // namespace attnd::testing
