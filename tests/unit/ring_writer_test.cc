// The ring writer on a ring that nothing consumes: each test acknowledges commands itself.
#include "attnd/runtime/queue/ring_writer.h"

#include <map>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/ring_access.h"
#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kPoolLayers = 6;

struct Rig {
  explicit Rig(uint64_t first = 0) : writer(ring, arena.data(), groups.places(), first) { abi::reset(ring, first); }

  bool try_send(Plan& plan, const std::vector<uint32_t>& layers, bool looks_ahead = false) {
    std::vector<Job> jobs(layers.size());
    std::vector<Job*> pointers;
    for (size_t i = 0; i < jobs.size(); ++i) {
      jobs[i].layer = layers[i];
      pointers.push_back(&jobs[i]);
    }
    return writer.try_send(plan, pointers, looks_ahead);
  }

  void complete_oldest() {
    abi::acknowledge(ring, writer.oldest());
    writer.retire();
  }

  void complete_all() {
    while (!writer.is_idle()) complete_oldest();
  }

  abi::Command command(uint64_t number) { return abi::try_fetch(ring, number).value(); }

  abi::Ring ring;
  std::vector<std::byte> arena{abi::kArenaBytes};
  LayerGroups groups{{.layers = kPoolLayers}};
  RingWriter writer;
};

Plan plan_of(size_t pages) { return {.items = {{}}, .words = std::vector<uint32_t>(pages)}; }

TEST_CASE("A token's layers share one upload, and do not wait for each other", "[ring-writer]") {
  Rig rig;
  Plan plan = plan_of(1);
  REQUIRE(rig.try_send(plan, {0}));
  REQUIRE(rig.writer.next() == 2);
  CHECK(rig.command(0).upload_bytes == round_up(plan.bytes(), abi::kArenaAlignment));
  CHECK(rig.command(1).after == 1);
  rig.complete_oldest();

  for (const uint32_t layer : {1, 2, 1}) REQUIRE(rig.try_send(plan, {layer}));
  REQUIRE(rig.writer.next() == 5);
  CHECK(rig.command(2).after == 0);
  CHECK(rig.command(3).after == 0);
  CHECK(rig.command(4).after == 2);
}

TEST_CASE("A command waits for every one in flight that uploads, copies pages or shares a layer", "[ring-writer]") {
  const uint64_t first = GENERATE(as<uint64_t>(), 0, (1ULL << 32) - 100);
  Rig rig(first);
  reference::Random random(first);
  std::vector<Plan> plans(4, plan_of(1));
  plans[0].touches_every_layer = true;
  std::map<uint64_t, uint32_t> layer_bits;  // of the commands that are not uploads
  for (uint32_t turn = 0; turn < 2000; ++turn) {
    if (!rig.writer.is_idle() && random.between(0, 2) > 0) rig.complete_oldest();
    Plan& plan = plans[random.between(0, 3)];
    if (random.between(0, 9) == 0) plan.arena_generation = 0;  // as a new plan has
    std::vector<uint32_t> layers = random.permutation(kPoolLayers);
    layers.resize(random.between(1, 2));
    const uint64_t next = rig.writer.next();
    if (!rig.try_send(plan, layers)) {
      REQUIRE(rig.writer.next() == next);
      continue;
    }

    const uint64_t number = rig.writer.next() - 1;
    REQUIRE(number - rig.writer.oldest() < abi::kCommandSlots);
    layer_bits[number] = plan.touches_every_layer ? ~0U : 1U << layers.front() | 1U << layers.back();
    const uint32_t after = rig.command(number).after;
    for (uint64_t earlier = rig.writer.oldest(); earlier < number; ++earlier) {
      if (layer_bits.contains(earlier) && (layer_bits[earlier] & layer_bits[number]) == 0) continue;
      CAPTURE(first, turn, earlier, number, after);
      REQUIRE((after > 0 && number - after >= earlier));
    }
  }
  CHECK(layer_bits.size() > 500);
}

TEST_CASE("A full arena is reused only once the ring has drained", "[ring-writer][arena]") {
  Rig rig;
  Plan first = plan_of(abi::kArenaBytes / sizeof(PageId) * 2 / 3);
  Plan second = first;
  REQUIRE(rig.try_send(first, {0}));
  CHECK(!rig.try_send(second, {1}));
  rig.complete_all();
  REQUIRE(rig.try_send(second, {1}));
  rig.complete_all();

  const uint64_t next = rig.writer.next();
  REQUIRE(rig.try_send(first, {0}));
  CHECK(rig.command(next).upload_bytes == 0);  // which ends any guess at the second
  CHECK(rig.command(next + 1).after == 1);
  CHECK(rig.command(next + 1).upload_bytes ==
        round_up(first.bytes(), abi::kArenaAlignment));  // the second overwrote it
}

TEST_CASE("A guess names the next layer, with the plan that its kind of layer had last", "[ring-writer][look-ahead]") {
  Rig rig;
  const auto guess_after = [&](Plan& plan, uint32_t layer, bool looks_ahead = true) {
    REQUIRE(rig.try_send(plan, {layer}, looks_ahead));
    rig.complete_all();
    const abi::Guess guess = rig.command(rig.writer.next() - 1).guess;
    return std::pair(guess.plan, guess.layer);
  };
  // Two tokens' plans, where layer 4 alone has a window.
  std::vector<Plan> full(2, plan_of(1));
  std::vector<Plan> windowed(2, plan_of(1));
  for (uint32_t layer = 0; layer < kPoolLayers; ++layer) guess_after(layer == 4 ? windowed[0] : full[0], layer);
  guess_after(full[1], 0);
  CHECK(guess_after(full[1], 1) == std::pair(full[1].arena_offset, 2U));
  guess_after(full[1], 2);
  CHECK(guess_after(full[1], 3) == std::pair(windowed[0].arena_offset, 4U));
  CHECK(guess_after(windowed[1], 4) == std::pair(full[0].arena_offset, 5U));
  CHECK(guess_after(full[1], 5) == std::pair(full[1].arena_offset, 0U));
  CHECK(guess_after(full[1], 0, false).first == abi::kNone);

  Plan huge = plan_of((abi::kArenaBytes - 640) / sizeof(PageId));
  CHECK(guess_after(huge, 3) == std::pair(0U, 4U));  // the others have left the arena
}

}  // namespace
}  // namespace attnd::testing
