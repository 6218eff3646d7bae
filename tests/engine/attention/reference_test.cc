// The reference and the checks are what every other case trusts.
#include <algorithm>
#include <cmath>

#include "attnd/tests/engine/harness/checks.h"
#include "attnd/tests/engine/harness/scheduler.h"
#include "attnd/tests/reference/formats.h"

namespace attnd::testing {
namespace {

using reference::Format;

TEST_CASE("The reference's formats have their standard bits", "[reference]") {
  const auto [format, values, bytes] = GENERATE(table<Format, Values, std::vector<uint8_t>>(
      {{Format::kF32, {-1.5}, {0, 0, 0xC0, 0xBF}},
       {Format::kBF16, {1, -0x1p-133F, INFINITY}, {0x80, 0x3F, 0x01, 0x80, 0x80, 0x7F}},
       {Format::kF16, {1, -65504, 0x1p-24F, INFINITY}, {0, 0x3C, 0xFF, 0xFB, 0x01, 0, 0, 0x7C}},
       {Format::kFP8, {1, -448, 0x1p-9F, -0.0F}, {0x38, 0xFE, 0x01, 0x80}}}));
  CHECK(std::ranges::equal(reference::encode(values, format), std::as_bytes(std::span(bytes))));
  check_same_bits(reference::decode(std::as_bytes(std::span(bytes)), format), values);
  CHECK(std::isnan(reference::decode(reference::encode(Values{NAN}, format), format).at(0)));
}

TEST_CASE("The relative error does not let NaN through", "[reference]") {
  CHECK(reference::relative_error(Values{3, 5}, Values{3, 4}) == Approx(0.2));
  CHECK(reference::relative_error(Values{0}, Values{0}) == 0);
  CHECK(reference::relative_error(Values{1}, Values{0}) > 1);
  CHECK(reference::relative_error(Values{NAN}, Values{1}) > 1);
  CHECK(reference::relative_error(Values{1}, Values{NAN}) > 1);
}

TEST_CASE("The checks find a small fault in one token of any result", "[reference]") {
  Scheduler s;
  const Rows rows = {rewound(7, 0, 50)};
  const Call call{.data = s.draw(50), .input = DType::kF32};
  const Reply right = s.step(rows, call);
  CHECK(check_step(s.model(), rows, call, {}, right).empty());

  const auto report = [&](Values Reply::*result) {
    Reply wrong = right;
    const size_t width = (wrong.*result).size() / 50;
    for (float& value : std::span(wrong.*result).subspan(20 * width, width)) value *= 1.02F;
    return check_step(s.model(), rows, call, {}, wrong);
  };
  CHECK_THAT(report(&Reply::out), ContainsSubstring("sequence 7") && ContainsSubstring("token 20: out"));
  CHECK_THAT(report(&Reply::lse), ContainsSubstring("token 20: lse"));
  CHECK_THAT(report(&Reply::k_rd), ContainsSubstring("k_rd") && ContainsSubstring("position 20"));
  CHECK_THAT(report(&Reply::v_rd), ContainsSubstring("v_rd") && ContainsSubstring("position 20"));
}

}  // namespace
}  // namespace attnd::testing
