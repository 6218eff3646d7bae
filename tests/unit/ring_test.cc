#include "attnd/kernels/abi/ring_access.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

TEST_CASE("A command is seen once it is published and not before, wherever the counters start", "[ring]") {
  const uint64_t first = GENERATE(as<uint64_t>(), 0, (1ULL << 31) - 11, (1ULL << 32) - 11, 1ULL << 32);
  abi::Ring ring;
  abi::reset(ring, first);
  for (uint64_t number = first; number < first + 4 * abi::kCommandSlots; ++number) {
    CAPTURE(number);
    CHECK(!abi::try_fetch(ring, number));
    const auto payload = static_cast<uint32_t>(number - first + 1);
    abi::publish(ring, number, {.plan = payload});
    CHECK(abi::try_fetch(ring, number).value_or(abi::Command{}).plan == payload);

    CHECK(!abi::is_complete(ring, number));
    abi::acknowledge(ring, number);
    CHECK(abi::is_complete(ring, number));
    CHECK(abi::is_complete(ring, number - std::min<uint64_t>(number - first, abi::kCommandSlots)));
  }
}

TEST_CASE("A command is not seen while any of its words is still the last one's", "[ring]") {
  const uint64_t number = (uint64_t{1} << 32) + 2;
  abi::Ring ring;
  abi::reset(ring, number - abi::kCommandSlots);
  abi::publish(ring, number - abi::kCommandSlots, {});
  abi::Slot& slot = ring.slots[number % abi::kCommandSlots];
  const abi::Slot earlier = slot;
  for (uint32_t word = 0; word < abi::kSlotWords; ++word) {
    abi::publish(ring, number, {});
    slot.words[word] = earlier.words[word];
    CHECK(!abi::try_fetch(ring, number));
  }
}

}  // namespace
}  // namespace attnd::testing
