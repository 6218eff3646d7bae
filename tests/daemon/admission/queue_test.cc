// The two places where a request waits, each by itself: for memory, and for its turn at the engine.
#include <future>
#include <thread>

#include "attnd/server/admission/fair_queue.h"
#include "attnd/server/admission/memory_budget.h"
#include "attnd/server/base/status.h"
#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using server::MemoryBudget;

struct FakeCaller final : server::Caller {
  bool is_gone() override {
    ++questions;
    return has_gone;
  }

  std::atomic<bool> has_gone = false;
  std::atomic<int> questions = 0;
};

struct Waiter {
  Waiter(MemoryBudget& budget, uint64_t bytes, uint64_t waiting_bytes = 0)
      : done(std::async(std::launch::async, [=, this, &budget] {
          budget.wait(share, bytes, waiting_bytes, caller, [this] {
            if (caller.is_gone()) throw server::Abandoned();
          });
        })) {
    REQUIRE(eventually([&] { return caller.questions > 0 || is_done(); }));
  }

  bool is_done() const { return done.wait_for(0s) == std::future_status::ready; }

  FakeCaller caller;
  MemoryBudget::Share share;
  std::future<void> done;
};

TEST_CASE("A budget fills to the byte, with a reserve for small requests beside it", "[overload]") {
  MemoryBudget budget(3200, [] {});
  FakeCaller caller;
  MemoryBudget::Share first;
  MemoryBudget::Share second;
  MemoryBudget::Share small;
  CHECK(budget.try_resize(first, 3000, caller));
  CHECK_FALSE(budget.try_resize(second, 201, caller));
  CHECK(budget.try_resize(second, 200, caller));
  CHECK_FALSE(budget.try_resize(small, 101, caller));
  caller.is_owed_replies = true;
  CHECK_FALSE(budget.try_resize(small, 51, caller));
  caller.is_owed_replies = false;
  CHECK(budget.try_resize(small, 100, caller));
  CHECK(budget.used_bytes() == 3300);

  CHECK(first.split(1000).bytes() == 1000);
  CHECK(budget.used_bytes() == 2300);
  CHECK_FALSE(budget.try_resize(first, 9999, caller));
  second = {};
  CHECK(budget.try_resize(first, 9999, caller));  // alone
}

TEST_CASE("Requests get memory in the order that they came, unless their caller goes", "[overload]") {
  std::atomic<int> shortages = 0;
  MemoryBudget budget(3200, [&] { ++shortages; });
  Waiter holder(budget, 2000);
  Waiter impatient(budget, 2000);
  Waiter giant(budget, 9999);
  Waiter fitting(budget, 1000);
  CHECK(holder.is_done());
  CHECK(shortages > 3);

  impatient.caller.has_gone = true;
  CHECK_THROWS_AS(impatient.done.get(), server::Abandoned);
  holder.share = {};
  giant.done.get();
  CHECK_FALSE(fitting.is_done());
  giant.share = {};
  fitting.done.get();
  CHECK(budget.used_bytes() == 1000);
}

TEST_CASE("Nobody waits behind a caller that is owed replies", "[overload]") {
  MemoryBudget budget(3200, [] {});
  Waiter reply(budget, 1000);
  Waiter slow_reader(budget, 9999);
  FakeCaller other;
  MemoryBudget::Share share;
  CHECK_FALSE(budget.try_resize(share, 1000, other));
  slow_reader.caller.is_owed_replies = true;
  CHECK(budget.try_resize(share, 1000, other));
  Waiter(budget, 1000).done.get();
  share = {};
  reply.share = {};
  slow_reader.done.get();
}

TEST_CASE("A request is refused if too much waits already, or if it waits too long", "[overload]") {
  MemoryBudget budget(3200, [] {});
  Waiter holder(budget, 3200);
  Waiter pipelining(budget, 1000, 1000);
  pipelining.caller.is_owed_replies = true;
  Waiter lone(budget, 1000, 600);
  Waiter one_too_many(budget, 1000, 1);
  CHECK(one_too_many.caller.questions == 0);
  CHECK_THROWS_AS(one_too_many.done.get(), server::Refused);
  CHECK_THROWS_AS(lone.done.get(), server::Refused);
  holder.share = {};
  CHECK_NOTHROW(pipelining.done.get());
}

TEST_CASE("Behind a busy engine, short steps go first, and names share the rest evenly", "[overload]") {
  Engine engine({.backend = BackendChoice::kCpu, .cache = {.kv_heads = 1, .head_dim = 4, .pages = 4}});
  const Handle handle = engine.open("name").value().handle;
  const std::array<std::byte, 16> zeros = {};
  const Row rewound{.rewind = true};
  const Tensor tensor{DType::kF32, {1, 1, 4}, zeros};
  const attnd::Step step{.rows = {&rewound, 1}, .k = tensor, .v = tensor};

  server::FairQueue turns(engine);
  std::map<char, std::future<Pending>> started;
  const auto start = [&](char label, uint64_t name, std::chrono::nanoseconds cost) {
    const size_t before = turns.waiting() + engine.statistics().steps;
    started[label] = std::async(std::launch::async, [&, name, cost] {
      std::optional<Pending> pending;
      turns.take(
          Handle{name}, cost, [] {}, [&] { return pending.emplace(engine.submit(handle, step).value()).number(); });
      return *std::move(pending);
    });
    REQUIRE(eventually([&] { return turns.waiting() + engine.statistics().steps > before; }));
  };
  engine.hold_for_test(true);
  start('a', 1, server::FairQueue::kHorizon - 1ns);
  start('b', 1, 1ns);
  CHECK(turns.waiting() == 0);
  for (const char label : {'c', 'd', 'e'}) start(label, 1, 100ms);
  for (const char label : {'f', 'g'}) start(label, 2, 120ms);
  start('h', 3, 5ms);
  CHECK(turns.waiting() == 6);
  engine.hold_for_test(false);

  std::string order(started.size(), ' ');
  for (auto& [label, pending] : started) order.at(pending.get().number() - 1) = label;
  CHECK(order == "abhcfdge");
}

}  // namespace
}  // namespace attnd::testing
