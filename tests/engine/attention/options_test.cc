// Scale, window, softcap, sinks and rotary embedding.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

// None, each option alone, then all together.
std::vector<Options> option_sets(Scheduler& s, uint32_t window) {
  const CacheConfig& cache = s.model().cache();
  Values sinks = s.random().normal(size_t{cache.kv_heads} * 4, 2);
  for (float& sink : sinks) sink += 6;  // about as large as the highest scores
  const Values inv_freq = frequencies(cache.head_dim / 2);
  return {{},
          {.scale = 0.04F},
          {.window = window},
          {.softcap = 4},
          {.sinks = sinks},
          {.inv_freq = inv_freq},
          {.scale = 0.04F, .window = window, .softcap = 4, .sinks = sinks, .inv_freq = inv_freq, .interleaved = true}};
}

TEST_CASE("Options work alone and together on mixed rows", "[options]") {
  Scheduler s({.head_dim = GENERATE(20U, 64U, 128U, 256U), .dtype = GENERATE(kBF16, kF16, kFP8), .pages = 128});
  Rows rows = s.fill_each({317, 317, 317});
  rows[1].tokens = 5;
  rows[2].tokens = 70;
  for (const Options& options : option_sets(s, 45)) {
    s.step({rows[0]}, {.options = options});
    s.step(rows, {.options = options});
  }
}

TEST_CASE("Options survive a split and a merge", "[options][split]") {
  Scheduler s({.kv_heads = GENERATE(1U, 2U), .head_dim = 128, .dtype = GENERATE(kBF16, kFP8)});
  s.fill(1, 5000);
  for (const Options& options : option_sets(s, 3001)) {
    for (const uint32_t tokens : {1, 4, 40}) s.step({rewound(1, 5000, tokens)}, {.options = options});
  }
}

TEST_CASE("All options run at once", "[options][short]") {
  Scheduler s({.head_dim = 128});
  Rows rows = s.fill_each({1500, 100});
  rows[1].tokens = 40;
  s.step(rows, {.options = option_sets(s, 1000).back()});
}

TEST_CASE("A scale may be negative or zero", "[options][scale]") {
  Scheduler s({.dtype = GENERATE(kBF16, kFP8)});
  Rows rows = s.fill_each({2500, 5, 100});
  rows[2].tokens = 50;
  for (const float scale : {-0.125F, 0.0F, -0.0F}) {
    s.step(rows, {.options = {.scale = scale}});
    s.step(rows, {.options = {.scale = scale, .window = 20, .softcap = 3}});
  }
}

TEST_CASE("A window includes its token, and moves with each token of a chunk", "[options][window][literal]") {
  Scheduler s({.page_size = 4});
  check_close(s.mean({{1, 0, 3}}, {2, 4, 8}, {.window = 2}), {2, 3, 6});
  check_close(s.mean({{1, 3}}, {16}, {.window = 2}), {12});
  check_close(s.mean({{1, 4}}, {3}, {.window = 1}), {3});
  check_close(s.mean({{1, 5, 5}}, {5, 1, 9, 2, 7}, {.window = 3}), {8, 3, 5, 4, 6});
}

TEST_CASE("A window starts anywhere in a page or a tile", "[options][window]") {
  Scheduler s({.head_dim = GENERATE(64U, 256U)});
  Rows rows = s.fill_each({383, 383, 383});
  rows[1].tokens = 7;
  rows[2].tokens = 140;
  for (const uint32_t window : {1U, 2U, 16U, 63U, 64U, 65U, 127U, 128U, 129U, 383U, 384U, 385U, 1U << 31, ~0U}) {
    // With a small scale, one position too many or too few shows.
    s.step(rows, {.group = 2, .options = {.scale = 1e-3F, .window = window}});
  }
}

TEST_CASE("NaN before a row's window has no effect", "[options][window][nan]") {
  Scheduler s({.dtype = GENERATE(kBF16, kFP8), .page_size = GENERATE(1U, 16U)});
  for (const uint32_t spoilt : {256, 272, 203}) {
    const Values nan = s.uniform(Values(spoilt, NAN));
    s.step({rewound(1, 0, spoilt)}, {.mode = Mode::kAppendOnly, .data = {.k = nan, .v = nan}});
    s.step({{1, spoilt, 99}}, {.mode = Mode::kAppendOnly});
    for (const uint32_t tokens : {1, 4, 150}) s.step({rewound(1, spoilt + 99, tokens)}, {.options = {.window = 100}});
  }
}

TEST_CASE("A softcap levels huge scores", "[options][softcap][literal]") {
  Scheduler s;
  // Scores of 64 x 64 x (1, 2, -2) are capped to 30, 30 and -30.
  const Tokens data{s.uniform({64, 64, 64}), s.uniform({1, 2, -2}), s.uniform({2, 4, 100})};
  const Reply reply = s.step({{1, 0, 3}}, {.group = 1, .data = data, .options = {.scale = 1, .softcap = 30}});
  check_close({reply.out.back(), reply.lse.back()}, {3, 30.6931F});
}

TEST_CASE("A softcap far above the scores changes nothing", "[options][softcap]") {
  Scheduler s;
  const Rows rows = s.fill_each({300}, GENERATE(1U, 40U));
  for (const float softcap : {50.0F, 1e4F, 1e30F}) s.step(rows, {.options = {.softcap = softcap}});
}

TEST_CASE("A sink takes weight, unscaled and uncapped, and gives no value", "[options][sinks][literal]") {
  Scheduler s;
  const Options options{.scale = 7, .softcap = 0.5, .sinks = Values(2, std::log(3.0F))};
  check_close(s.mean({{1, 0, 2}}, {8, 2}, options), {2, 2});
  check_close(s.mean({{1, 2}}, {5}, {.sinks = {-1e30F, -1e30F}}), {5});
}

TEST_CASE("The LSE is a natural log, with the sink in it", "[options][sinks][literal]") {
  Scheduler s;
  s.fill(1, 5);
  Call call{.mode = Mode::kAttendOnly, .group = 1, .data = {.q = s.uniform({0})}};
  check_close(s.step({{1, 4}}, call).lse, {1.6094F, 1.6094F});
  call.options.sinks = {0, 30};
  check_close(s.step({{1, 4}}, call).lse, {1.7918F, 30});
}

TEST_CASE("Rope turns a pair by the position times its frequency", "[options][rope][literal]") {
  const bool interleaved = GENERATE(false, true);
  Scheduler s({.kv_heads = 1, .head_dim = 8});
  const Values k = {1, 2, 3, 4, 5, 6, 7, 8};
  // At position 2, a quarter turn and a half turn.
  const Options rope{.inv_freq = {0.78539816F, 1.57079633F}, .interleaved = interleaved, .magnitude = 2};
  const Call call{.mode = Mode::kAppendOnly, .data = {.k = k, .v = k}, .options = rope};
  const Values turned = interleaved ? Values{-4, 2, -6, -8} : Values{-6, -4, 2, -8};
  CHECK(s.step({{.sequence = 1, .rope_position = 2}}, call).k_rd == turned + Values{5, 6, 7, 8});
}

TEST_CASE("Rope may be partial, with a position for each row", "[options][rope]") {
  const auto [head_dim, pairs] =
      GENERATE(table<uint32_t, uint32_t>({{128, 32}, {128, 1}, {72, 9}, {20, 7}, {256, 127}}));
  Scheduler s({.head_dim = head_dim});
  for (const bool interleaved : {false, true}) {
    const Options rope{.inv_freq = frequencies(pairs), .interleaved = interleaved, .magnitude = 1.25F};
    s.step({{1, 0, 45}, {.sequence = 2, .tokens = 3, .rope_position = 811}}, {.options = rope});
    s.step({{1, 45}, {.sequence = 2, .position = 3, .rope_position = 0}}, {.options = rope, .input = kF32});
    s.step({{1, 20, 20}}, {.mode = Mode::kAttendOnly, .options = rope});
    s.release({1, 2});
  }
}

TEST_CASE("Rope is accurate up to the context limit", "[options][rope]") {
  Scheduler s({.head_dim = 128, .dtype = kF16});
  const Call call{.options = {.inv_freq = frequencies(64)}};
  const uint32_t start = Limits().context - 51;
  s.step({{.sequence = 1, .tokens = 50, .rope_position = start}}, call);
  s.step({{.sequence = 1, .position = 50, .rope_position = start + 50}}, call);
}

TEST_CASE("A token has the same cached bits however it was chunked", "[options][rope][fp8]") {
  Scheduler s({.head_dim = 72, .dtype = GENERATE(kBF16, kF16, kFP8)});
  const Options rope{.inv_freq = frequencies(GENERATE(0U, 36U)), .magnitude = 1.1F};
  const Tokens data = s.draw(150);
  const Reply whole = s.step({{1, 0, 150}}, {.data = data, .options = rope, .input = kF32});
  for (const uint32_t chunk : {1, 3, 50}) {
    for (const Mode mode : {Mode::kBoth, Mode::kAppendOnly}) {
      Reply joined;
      for (uint32_t at = 0; at < 150; at += chunk) {
        const Call call{.mode = mode, .data = slice(data, 150, at, chunk), .options = rope, .input = kF32};
        const Reply reply = s.step({rewound(2, at, chunk)}, call);
        joined.k_rd = std::move(joined.k_rd) + reply.k_rd;
        joined.v_rd = std::move(joined.v_rd) + reply.v_rd;
      }
      CAPTURE(chunk, mode);
      check_same_bits(joined.k_rd + joined.v_rd, whole.k_rd + whole.v_rd);
    }
  }
}

}  // namespace
}  // namespace attnd::testing
