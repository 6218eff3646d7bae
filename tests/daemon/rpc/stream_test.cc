// StreamAppendAttend, and the client's Stream.
#include <grpcpp/channel.h>

#include <atomic>
#include <thread>

#include "attnd/proto/attention.grpc.pb.h"
#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

TEST_CASE("Dependent steps on one stream are answered in order, at any depth") {
  const size_t depth = GENERATE(1, 3, 300);
  Scheduler s;
  std::vector<Step> steps;
  for (uint32_t i = 0; i < 300; ++i)
    steps.push_back(s.make_step({row(1, i / kLayers), row(2, i / kLayers)}, i % kLayers));
  client::Stream stream = s.session.stream();
  for (size_t sent = 0, received = 0; received < steps.size(); ++received) {
    while (sent < steps.size() && stream.in_flight() < depth) stream.send(steps[sent++]);
    s.check(steps[received], stream.receive());
  }
  stream.finish();
  CHECK(s.length_of(2) == 150);
}

TEST_CASE("A stream goes from lone steps to pipelined ones, to rest, and back") {
  Scheduler s;
  Step step = s.make_step({rewinding(row(1, 0))});
  const std::string expected = s.send(step).out().data();
  client::Stream stream = s.session.stream();
  for (const auto& [depth, rest] : {std::pair(1, 0ms), {100, 0ms}, {1, 0ms}, {1, 5ms}, {3, 0ms}, {1, 0ms}}) {
    for (int round = 0; round < 20; ++round) {
      for (int i = 0; i < depth; ++i) stream.send(step);
      while (stream.in_flight() > 0) REQUIRE(stream.receive().out().data() == expected);
      std::this_thread::sleep_for(rest);
    }
  }
  stream.finish();
}

TEST_CASE("A refusal ends a stream after the earlier replies, and nothing behind it runs") {
  Scheduler s;
  std::vector<Step> steps;
  for (const uint32_t position : {0, 1, 7, 2, 3}) steps.push_back(s.make_step({row(1, position)}));
  client::Stream stream = s.session.stream();
  for (Step& step : steps) stream.send(step);
  s.check(steps[0], stream.receive());
  s.check(steps[1], stream.receive());
  CHECK(outcome_of([&] { stream.receive(); }) == "bad-position");
  CHECK(outcome_of([&] { stream.finish(); }) == "bad-position");
  CHECK(s.length_of(1) == 2);
}

TEST_CASE("A stream may be empty, and finishing one runs the steps whose replies were not read") {
  Scheduler s;
  s.session.stream().finish();
  client::Stream stream = s.session.stream();
  Step step = s.make_step({row(1, 0, 3)});
  stream.send(step);
  stream.finish();
  CHECK(s.length_of(1) == 3);
}

TEST_CASE("A client may wait for ever") {
  Scheduler s;
  s.session = client::Client(shared_daemon().address(), std::chrono::milliseconds::max()).open(s.name);
  client::Stream stream = s.session.stream();
  Step step = s.make_step({row(1, 0)});
  stream.send(step);
  CHECK_NOTHROW(s.check(step, stream.receive()));
}

TEST_CASE("Sending far more than the daemon will buffer does not deadlock the client") {
  Scheduler s;
  Step step = s.make_bulky_step();
  client::Stream stream = s.session.stream();
  for (int i = 0; i < 200; ++i) stream.send(step);
  while (stream.in_flight() > 1) stream.receive();
  CHECK_NOTHROW(s.check(step, stream.receive()));
}

TEST_CASE("A stream that is abandoned with steps in flight leaves no page behind") {
  Scheduler s;
  Step step = s.make_bulky_step();
  for (int abandoned = 0; abandoned < 10; ++abandoned) {
    client::Stream stream = s.session.stream();
    for (int i = 0; i < abandoned; ++i) stream.send(step);
  }
  s.session.close();
  CHECK(s.free_pages() == kFreePages);
}

TEST_CASE("The daemon stops reading a stream whose client does not read, and serves others") {
  constexpr int kSteps = 2000;  // 500 MiB of replies
  Scheduler s;
  const Step step = s.make_bulky_step();
  grpc::ClientContext context;
  v1::AttentionService::Stub stub(s.client.channel());
  const auto stream = stub.StreamAppendAttend(&context);
  std::atomic<int> sent = 0;
  std::jthread sender([&] {
    while (sent < kSteps && stream->Write(step)) ++sent;
  });
  for (int before = -1; sent == 0 || sent != before; std::this_thread::sleep_for(300ms)) before = sent;
  CHECK(sent < kSteps);
  CHECK_NOTHROW(Scheduler().run({row(1, 0)}));
  context.TryCancel();
  sender.join();
  CHECK(stream->Finish().error_code() == grpc::CANCELLED);
}

}  // namespace
}  // namespace attnd::testing
