// Number formats, worked answers, and extreme but finite values.
#include <cmath>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using enum DType;

// Three tokens of dim 4 in pages 2 and 0. The values are (1, 2, 3, 4) times `sizes`, and every query is (1, 0, 0, 0),
// so at a scale of 0.5 the tokens weigh w, 1 and w, where w = e^0.5 = 1.64872.
class WorkedExample {
 public:
  WorkedExample(DType dtype, const Values& sizes)
      : s_({.kv_heads = 1, .head_dim = 4, .dtype = dtype, .page_size = 2, .pages = 3, .scheduler_pages = 3}) {
    if (dtype == kFP8) s_.use_scales({1, 1});
    for (const float size : sizes) {
      data_.q = data_.q + Values{1, 0, 0, 0, 1, 0, 0, 0};
      data_.v = data_.v + times(size, 1);
    }
    s_.step({paged(1, 0, 3, {2, 0})}, {.mode = Mode::kAppendOnly, .data = data_});
  }

  // Sends the tokens from `position` on again, with their queries.
  Reply send(uint32_t position, uint32_t window = 0) {
    const uint32_t tokens = 3 - position;
    return s_.step(
        {{1, position, tokens}},
        {.group = 2, .data = slice(data_, 3, position, tokens), .options = {.scale = 0.5, .window = window}});
  }

  static Values times(float size, int heads = 2) {
    const Values head = scaled({1, 2, 3, 4}, size);
    return heads == 1 ? head : head + head;
  }

 private:
  Scheduler s_;
  Tokens data_{.k = {1, 0, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0}};
};

TEST_CASE("The worked example has its answers", "[numbers][literal]") {
  WorkedExample example(GENERATE(kBF16, kF16), {1, 10, 100});
  constexpr float kAll = 41.0758F;       // (w + 10 + 100 w) / (2 w + 1)
  constexpr float kLastTwo = 66.0213F;   // (10 + 100 w) / (1 + w)
  constexpr float kFirstTwo = 4.39787F;  // (w + 10) / (w + 1)
  const Reply decode = example.send(2);
  check_close(decode.out, WorkedExample::times(kAll));
  check_close(decode.lse, {1.45802F, 1.45802F});
  check_close(example.send(2, 2).out, WorkedExample::times(kLastTwo));
  check_close(example.send(1).out, WorkedExample::times(kFirstTwo) + WorkedExample::times(kAll));
}

TEST_CASE("The worked example has its answers on an FP8 cache", "[numbers][fp8][literal]") {
  SECTION("small values are exact") {  // (w + 2 + 4 w) / (2 w + 1)
    check_close(WorkedExample(kFP8, {1, 2, 4}).send(2).out, WorkedExample::times(2.38365F));
  }
  SECTION("100, 200, 300 and 400 become multiples of 96") {  // (w + 10 + 96 w) / (2 w + 1)
    check_close(WorkedExample(kFP8, {1, 10, 100}).send(2).out, WorkedExample::times(39.5412F));
  }
}

TEST_CASE("The cache rounds to nearest even, and saturates", "[numbers][fp8][literal]") {
  constexpr float kTopBF16 = 0x1.FEp127F;
  const auto [dtype, given, kept] = GENERATE(table<DType, Values, Values>(
      {{kFP8,
        {17, 19, 17.01F, 272, 449, 465, -1e30F, 0x1p-10F, 0x3p-10F},
        {16, 20, 18, 256, 448, 448, -448, 0, 0x1p-8F}},
       {kF16, {2049, 2051, 65519, 65520, -1e30F, 0x1p-25F, 0x3p-25F}, {2048, 2052, 65504, 65504, -65504, 0, 0x1p-23F}},
       {kBF16, {257, 259, 257.01F, 0x1.FFp127F, -0x1.FFFFFEp127F}, {256, 260, 258, kTopBF16, -kTopBF16}}}));
  Scheduler s({.dtype = dtype});
  if (dtype == kFP8) s.use_scales({1, 1});
  const auto tokens = static_cast<uint32_t>(given.size());
  const Tokens data{s.uniform(Values(tokens), 4), s.uniform(given), s.uniform(given)};

  const Reply reply = s.step({{0, 0, tokens}}, {.mode = Mode::kAppendOnly, .data = data, .input = kF32});
  check_same_bits(reply.k_rd, s.uniform(kept));
  Rows decodes;
  for (uint32_t i = 1; i <= tokens; ++i) decodes.push_back({i, 0});
  check_same_bits(s.step(decodes, {.data = data, .input = kF32}).v_rd, s.uniform(kept));
}

TEST_CASE("FP8 scales need not be powers of two, or near 1", "[numbers][fp8]") {
  const auto [k_size, v_size] = GENERATE(table<float, float>({{1, 1}, {0x1p-20F, 0x1p30F}, {0x1p20F, 0x1p-30F}}));
  Scheduler s({.head_dim = 128, .dtype = kFP8});
  s.use_scales({0.0071F * k_size, 0.013F * v_size});
  for (const TestRow& row : Rows{{1, 0, 300}, {1, 300}, {1, 301, 4}}) {
    const Tokens data = s.draw(row.tokens);
    s.step({row}, {.data = {scaled(data.q, 1 / k_size), scaled(data.k, k_size), scaled(data.v, v_size)}});
  }
  s.check_cache();
}

TEST_CASE("Every input dtype goes to every output dtype", "[numbers][dtypes]") {
  Scheduler s({.head_dim = GENERATE(20U, 128U), .dtype = GENERATE(kBF16, kF16, kFP8)});
  Rows rows = s.fill_each({2000, 0, 30});
  rows[2].tokens = 35;
  for (const DType output : {kUnspecified, kF32, kF16, kBF16}) {
    for (const DType input : {kF32, kF16, kBF16}) {
      s.step({rows[0], rows[1]}, {.input = input, .output = output});
      s.step(rows, {.input = input, .output = output});
    }
    s.read(2, 0, 7, 50, output);
    s.finish();
  }
}

// Rows that decode, verify a draft and extend, each after a prefix of `make(tokens)` that is long enough to be split.
void run_rows_of(Scheduler& s, Call call, const std::function<Tokens(uint32_t)>& make) {
  s.step({{1, 0, 2000}}, {.mode = Mode::kAppendOnly, .data = make(2000), .input = call.input});
  for (const TestRow& row : Rows{{1, 2000}, {1, 2001, 3}, {1, 2004, 40}, {2, 0, 70}, {3, 0}}) {
    call.data = make(row.tokens);
    s.step({row}, call);
  }
  s.release({1, 2, 3});
}

TEST_CASE("Equal scores of any size give the mean, and masked ones give nothing", "[numbers][extreme]") {
  const DType dtype = GENERATE(kBF16, kF16, kFP8);
  Scheduler s({.dtype = dtype});
  // The scores are 2,048 x q: from beyond F16, past any finite stand-in for a mask, to near the end of F32.
  const float q = GENERATE(0x1p6F, -0x1p6F, 0x1p30F, -0x1p30F, 0x1p100F, -0x1p100F);
  CAPTURE(q);
  if (dtype == kFP8) s.use_scales({1, 1});
  run_rows_of(s, {.input = kBF16}, [&](uint32_t tokens) {
    return Tokens{s.uniform(Values(tokens, q), 4), s.uniform(Values(tokens, 256)), s.draw(tokens).v};
  });
}

TEST_CASE("One score far above the rest takes all the weight", "[numbers][extreme][literal]") {
  Scheduler s({.dtype = GENERATE(kBF16, kF16)});
  for (const uint32_t winner : {0, 1500, 2999}) {
    Values keys(3000, -1000);
    Values values(3000, 1);
    keys[winner] = 1000;
    values[winner] = 7;
    s.step({rewound(1, 0, 3000)}, {.mode = Mode::kAppendOnly, .data = {.k = s.uniform(keys), .v = s.uniform(values)}});
    const Call query{.mode = Mode::kAttendOnly, .data = {.q = s.uniform({1000}, 4)}};
    check_close({s.step({{1, 2999}}, query).out[0]}, {7});
  }
}

TEST_CASE("Queries beyond the range of F16 work on every cache", "[numbers][extreme]") {
  Scheduler s({.dtype = GENERATE(kBF16, kF16, kFP8)});
  const float size = GENERATE(0x1p20F, 0x1p80F, 0x1p-40F);
  for (const DType input : {kBF16, kF32}) {
    run_rows_of(s, {.options = {.scale = 0.125F / size}, .input = input}, [&](uint32_t tokens) {
      Tokens data = s.draw(tokens);
      data.q = scaled(data.q, size);
      return data;
    });
  }
}

TEST_CASE("Sums of very large or small values keep their precision", "[numbers][extreme]") {
  const auto [dtype, size] =
      GENERATE(table<DType, float>({{kF16, 30000}, {kBF16, 1e30F}, {kBF16, 1e-25F}, {kFP8, 14}}));
  Scheduler s({.dtype = dtype});
  run_rows_of(s, {.options = {.scale = 1e-3F}}, [&, factor = size](uint32_t tokens) {
    Tokens data = s.draw(tokens);
    for (float& value : data.v) value = factor * (1 + std::abs(value));  // all of one sign, and some saturate
    return data;
  });
}

}  // namespace
}  // namespace attnd::testing
