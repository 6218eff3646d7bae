// ops::Attention from C++. The Python tests, which go through the same class, hold its results against a reference.
#include "attnd/runtime/launch/attention.h"

#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kOpsDim = 8;

// One head of f16, in two pages of two slots. With a q of zeros, a token's output is the mean of the values that it
// sees.
struct OwnPool {
  static constexpr uint16_t kOne = 0x3C00;
  static constexpr uint16_t kTwo = 0x4000;
  static constexpr uint16_t kThree = 0x4200;
  static constexpr uint16_t kFive = 0x4500;

  static ops::View<3> tokens(uint16_t (&data)[3][kOpsDim]) {
    return {data, DType::kF16, {3, 1, kOpsDim}, {kOpsDim, 0, 1}};
  }

  ops::View<4> side(uint32_t which) {
    return {pool[0][which], DType::kF16, {2, 2, 1, kOpsDim}, {4L * kOpsDim, kOpsDim, 0, 1}};
  }

  ops::Layer layer() {
    return {.q = tokens(zeros),
            .k = tokens(zeros),
            .v = tokens(v),
            .k_cache = side(0),
            .v_cache = side(1),
            .out = tokens(out)};
  }

  ops::Tables tables() const {
    return {.page_table = table, .rows = 1, .width = 2, .row_stride = 2, .lengths = &length, .starts = starts};
  }

  alignas(16) uint16_t pool[2][2][2][kOpsDim] = {};  // [page][K, V][slot]
  alignas(16) uint16_t zeros[3][kOpsDim] = {};
  alignas(16) uint16_t v[3][kOpsDim] = {{kOne}, {kThree}, {kFive}};
  alignas(16) uint16_t out[3][kOpsDim] = {};
  int32_t table[2] = {1, 0};
  int32_t length = 3;
  int32_t starts[2] = {0, 3};
  ops::Attention attention{{.q_heads = 1, .kv_heads = 1, .head_dim = kOpsDim, .page_size = 2}};
};

TEST_CASE("Attention appends to the caller's pool, and attends over it", "[ops][literal]") {
  OwnPool own;
  REQUIRE(own.attention.plan(own.tables()).ok());
  REQUIRE(own.attention.run(own.layer()).ok());
  CHECK(own.out[0][0] == OwnPool::kOne);
  CHECK(own.out[1][0] == OwnPool::kTwo);
  CHECK(own.out[2][0] == OwnPool::kThree);
  CHECK(own.pool[1][1][1][0] == OwnPool::kThree);
  CHECK(own.pool[0][1][0][0] == OwnPool::kFive);
}

TEST_CASE("Attention refuses wrong settings, arguments and contents", "[ops][refusals]") {
  CHECK_THROWS_AS(ops::Attention({.q_heads = 3, .kv_heads = 2, .head_dim = 8, .page_size = 2}), std::invalid_argument);
  OwnPool own;
  ops::Layer no_values = own.layer();
  no_values.v.reset();
  CHECK(own.attention.run(no_values).refusal().reason == Reason::kMalformed);

  own.table[1] = 2;
  REQUIRE(own.attention.plan(own.tables()).ok());
  CHECK(own.attention.run(own.layer()).refusal().reason == Reason::kBadPosition);
  CHECK(own.pool[1][1][0][0] == 0);
}

}  // namespace
}  // namespace attnd::testing
