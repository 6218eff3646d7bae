#include "attnd/runtime/queue/arena.h"

#include <cstring>

#include "attnd/kernels/abi/command.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

TEST_CASE("The arena takes a plan or a set of constants once, until it is cleared", "[arena]") {
  std::vector<std::byte> memory(abi::kArenaBytes);
  Arena arena(memory.data());
  const std::vector<float> constants = {1, 2, 3};
  Plan plan{.items = {{.op = abi::Op::kRead, .end = 9}}, .tables = {5, 6, 7}};
  CHECK(!arena.holds(plan));

  const uint32_t constants_at = arena.place(constants);
  const uint32_t plan_at = arena.place(plan);
  CHECK(plan_at % abi::kArenaAlignment == 0);
  CHECK(std::memcmp(&memory[constants_at], std::as_bytes(std::span(constants)).data(), 12) == 0);
  CHECK(reinterpret_cast<const abi::Item*>(&memory[plan_at])->end == 9);
  CHECK(std::memcmp(&memory[plan_at + sizeof(abi::Item)], plan.tables.data(), 12) == 0);
  const Arena::Range sent = arena.take_unsent();
  CHECK(sent.offset == constants_at);
  CHECK(sent.offset + sent.bytes >= plan_at + plan.bytes());

  CHECK(arena.place(constants) == constants_at);
  CHECK(arena.place(plan) == plan_at);
  CHECK(arena.take_unsent().bytes == 0);
  CHECK(arena.place(std::vector<float>{1, 2, 4}) == sent.offset + sent.bytes);
  CHECK(!arena.has_room(abi::kArenaBytes));

  arena.clear();
  CHECK(!arena.holds(plan));
  CHECK(arena.has_room(abi::kArenaBytes));
  arena.place(constants);
  CHECK(arena.take_unsent().bytes > 0);
}

TEST_CASE("The blocks' shares of an upload add up to it", "[arena]") {
  const uint32_t blocks = GENERATE(1, 5, 132);
  const uint32_t bytes = GENERATE(1, 131, 133, 100000) * abi::kArenaAlignment;
  const abi::Command command = {.plan = 3 * abi::kArenaAlignment, .upload_bytes = bytes};
  uint32_t reached = command.plan;
  for (uint32_t block = 0; block < blocks; ++block) {
    const abi::Item share = abi::upload_item(command, block, blocks);
    REQUIRE(share.begin == reached);
    REQUIRE(share.end % abi::kArenaAlignment == 0);
    reached = share.end;
  }
  CHECK(reached == command.plan + bytes);
}

}  // namespace
}  // namespace attnd::testing
