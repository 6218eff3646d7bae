// The C++ client's session: its order, its lease, and its recovery. tests/python loses its calls at every point.
#include <csignal>
#include <thread>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

v1::Row at_end(uint64_t sequence) {
  v1::Row bare = row(sequence, 0);
  bare.set_at_end(true);
  return bare;
}

v1::Name name_of(const Scheduler& s) {
  const std::vector<v1::Name> names = s.client.names();
  return *std::ranges::find(names, s.name, [](const v1::Name& each) { return each.name(); });
}

TEST_CASE("Submitted steps land in order and once each, though the daemon outlasts the timeout", "[session]") {
  const TempFolder folder;
  const Daemon daemon({"--lane", folder.path("lane")});
  Scheduler s(daemon);
  const client::Client hasty(daemon.address(), 300ms);
  s.session = hasty.open(s.name, {}, {.lane = GENERATE(true, false) ? hasty.lane(folder.path("lane")) : nullptr});

  std::vector<std::pair<Step, client::Pending<Reply>>> steps;
  for (uint32_t position = 0; position < 60; ++position) {
    if (position == 20) daemon.signal(SIGSTOP);
    Step step = s.make_step({at_end(1)});
    const client::Pending<Reply> pending = s.session.submit(step);
    *step.mutable_rows(0) = row(1, position);
    steps.emplace_back(step, pending);
  }
  CHECK_FALSE(steps.back().second.wait_for(500ms));
  daemon.signal(SIGCONT);
  for (const auto& [step, pending] : steps) s.check(step, pending.wait());
  CHECK(s.length_of(1) == 60);
}

TEST_CASE("A session renews its lease, which is 300 s by default, until it detaches", "[session]") {
  Scheduler s;
  CHECK(name_of(s).lease_seconds() == 300);
  s.session.step(s.make_step({at_end(1)}));
  s.session.detach();
  CHECK(name_of(s).lease_seconds() == 0);
  CHECK_THROWS_WITH(s.session.list(), ContainsSubstring("stale-handle: the client has detached"));

  s.session = s.client.open(s.name, 1s);
  std::this_thread::sleep_for(1500ms);
  s.session.step(s.make_step({at_end(1)}));
  CHECK(s.length_of(1) == 2);
}

TEST_CASE("A client of the first contract still repeats a step by opening again and rewinding", "[session]") {
  Scheduler s;
  s.run({row(1, 0, 5)});
  const Step step = s.make_step({rewinding(row(1, 5, 2))});
  const Reply first = s.send(step);
  s.session = s.client.open(s.name);
  CHECK(s.run(step).SerializeAsString() == first.SerializeAsString());
  CHECK(s.length_of(1) == 7);
}

}  // namespace
}  // namespace attnd::testing
