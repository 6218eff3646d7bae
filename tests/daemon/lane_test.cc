// Shared-memory lanes: through the client's Lane, and by hand for what no client would send.
#include <fcntl.h>
#include <sys/socket.h>

#include <csignal>
#include <cstring>
#include <random>

#include "attnd/proto/lane/posix.h"
#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

struct WithLanes {
  explicit WithLanes(const Words& flags = {}) : daemon(Words{"--lane", path, "--lane-size", "64KiB"} + flags) {}

  TempFolder folder;
  std::string path = folder.path("lane");
  Daemon daemon;
};

WithLanes& shared_lanes() {
  static WithLanes lanes;
  return lanes;
}

Reply run(Scheduler& s, client::Lane& lane, Step step) {
  lane.send(step);
  Reply reply = lane.receive();
  s.check(step, reply);
  return reply;
}

struct RawLane {
  explicit RawLane(const std::string& path) : socket(connect_to("unix:" + path)) {
    std::tie(memory, bytes) = lane::receive_welcome(socket);
    mapping.emplace(memory, bytes);
  }

  // Returns the reason for the step's refusal, or else "accepted".
  std::string call(
      const Step& step, const std::function<void(lane::Request&)>& edit = [](lane::Request&) {}) {
    REQUIRE(step.SerializeToArray(mapping->space().data(), 1024));
    lane::Header& header = mapping->header();
    lane::Request& request = header.requests[sent % lane::kSlots];
    request = {{0, step.ByteSizeLong()}, {1024, 8192}, {16384, 8192}, refusals};
    edit(request);
    header.requested.ring(sent + 1, socket.get());
    REQUIRE(header.answered.listen(sent, socket.get(), 30s) == lane::Heard::kRing);
    const lane::Answer& answer = header.answers[sent++ % lane::kSlots];
    refusals += answer.outcome == lane::Outcome::kRefused;
    return answer.outcome == lane::Outcome::kDone ? "accepted" : answer.reason;
  }

  lane::FileDescriptor socket;
  lane::FileDescriptor memory;
  uint64_t bytes = 0;
  std::optional<lane::Mapping> mapping;
  uint64_t sent = 0;
  uint64_t refusals = 0;
};

// Its tensors all start where the inputs do.
Step in_lane(Step step) {
  for (v1::Tensor* tensor : {step.mutable_q(), step.mutable_k(), step.mutable_v()}) {
    const size_t bytes = tensor->data().size();
    tensor->mutable_in_lane()->set_bytes(bytes);
  }
  return step;
}

TEST_CASE("Dependent steps in a lane are answered in order, at any depth and of any size that fits", "[lane]") {
  const size_t depth = GENERATE(1, 3, 200);
  Scheduler s(shared_lanes().daemon);
  std::vector<Step> steps;
  std::mt19937 random(depth);
  for (uint32_t i = 0, position = 0; i < 200; ++i) {
    const uint32_t tokens = i % 10 == 0 ? 1 + random() % 12 : 1;
    steps.push_back(s.make_step({row(1, position, tokens)}));
    position += tokens;
  }
  client::Lane lane = s.session.lane(shared_lanes().path);
  for (size_t sent = 0, received = 0; received < steps.size(); ++received) {
    while (sent < steps.size() && lane.in_flight() < depth) lane.send(steps[sent++]);
    s.check(steps[received], lane.receive());
  }
}

TEST_CASE("A lane's replies are those of a gRPC call", "[lane]") {
  Scheduler s(shared_lanes().daemon);
  client::Lane lane = s.session.lane(shared_lanes().path);
  Step step = s.make_step({rewinding(row(1, 0, 5)), row(2, 0, 0)}, 0, GENERATE(v1::DTYPE_F16, v1::DTYPE_F32));
  step.set_output_dtype(GENERATE(v1::DTYPE_UNSPECIFIED, v1::DTYPE_F32, v1::DTYPE_BF16));
  step.set_skip_read_back(GENERATE(false, true));
  step.set_return_lse(GENERATE(false, true));
  if (GENERATE(false, true)) step.clear_q();
  lane.send(step);
  const Reply by_lane = lane.receive();
  CHECK(by_lane.SerializeAsString() == s.send(step).SerializeAsString());
}

TEST_CASE("A step in place needs no copy, even behind more steps than the lane holds", "[lane]") {
  Scheduler s(shared_lanes().daemon);
  client::Lane lane = s.session.lane(shared_lanes().path);
  const auto text = [](std::span<const std::byte> bytes) {
    return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  Step step = s.make_step({rewinding(row(1, 0, 3))});
  step.set_return_lse(true);
  const Reply expected = s.send(step);
  Step shapes = step;
  for (v1::Tensor* tensor : {shapes.mutable_q(), shapes.mutable_k(), shapes.mutable_v()}) tensor->clear_data();

  for (int i = 0; i < 40; ++i) {
    const client::Lane::Inputs to = lane.prepare(shapes);
    for (const auto& [span, tensor] : {std::pair(to.q, step.q()), {to.k, step.k()}, {to.v, step.v()}}) {
      REQUIRE(span.size() == tensor.data().size());
      std::memcpy(span.data(), tensor.data().data(), span.size());
    }
    lane.commit();
  }
  while (lane.in_flight() > 0) {
    const client::Lane::Results results = lane.receive_in_place();
    CHECK(text(results.out) + text(results.lse) == expected.out().data() + expected.lse().data());
    CHECK(text(results.k_rd) + text(results.v_rd) == expected.k_rd().data() + expected.v_rd().data());
    CHECK(results.free_pages == expected.free_pages());
  }
  CHECK_THROWS_AS(lane.commit(), std::logic_error);
  shapes.mutable_q()->set_shape(0, UINT32_MAX);
  CHECK(outcome_of([&] { lane.prepare(shapes); }) == "over-limit");
}

TEST_CASE("Nothing behind a refused step runs, and the lane goes on", "[lane]") {
  Scheduler s(shared_lanes().daemon);
  client::Lane lane = s.session.lane(shared_lanes().path);
  Step wrong = s.make_step({row(1, 7)});
  Step behind = s.make_step({rewinding(row(1, 1))});
  run(s, lane, s.make_step({row(1, 0)}));
  lane.send(wrong);
  for (int i = 0; i < 50; ++i) lane.send(behind);  // more than the lane holds, so the refusal arrives meanwhile
  for (int i = 0; i < 51; ++i) CHECK(outcome_of([&] { lane.receive(); }) == "bad-position");
  CHECK(s.length_of(1) == 1);

  Step large = s.make_step({row(1, 1, 100)});
  CHECK(outcome_of([&] { lane.send(large); }) == "over-limit");
  s.run(large);
  run(s, lane, s.make_step({row(1, 101)}));

  s.session = s.client.open(s.name);
  lane.send(behind);
  CHECK(outcome_of([&] { lane.receive(); }) == "stale-handle");
}

TEST_CASE("Every offset and size in a lane is checked", "[lane]") {
  Scheduler s(shared_lanes().daemon);
  RawLane raw(shared_lanes().path);
  const Step step = in_lane(s.make_step({row(1, 0)}));
  const uint64_t space = raw.mapping->space().size();
  const lane::Extent bad =
      GENERATE_COPY(lane::Extent{space, 256}, lane::Extent{128, UINT64_MAX - 127}, lane::Extent{UINT64_MAX - 127, 256},
                    lane::Extent{0, space + 1}, lane::Extent{8, 256});
  for (const auto extent : {&lane::Request::message, &lane::Request::inputs, &lane::Request::results}) {
    CHECK(raw.call(step, [&](lane::Request& request) { request.*extent = bad; }) == "malformed");
  }
  Step misplaced = step;
  misplaced.mutable_k()->mutable_in_lane()->set_offset(bad.offset);
  misplaced.mutable_k()->mutable_in_lane()->set_bytes(bad.bytes);
  CHECK(raw.call(misplaced) == "malformed");
  CHECK(raw.call(step, [](lane::Request& request) { --request.message.bytes; }) == "malformed");
  CHECK(raw.call(step, [](lane::Request& request) { request.results.bytes = 512; }) == "over-limit");
  Step vast = step;
  for (int i = 0; i < 3; ++i) vast.mutable_q()->set_shape(i, UINT32_MAX);
  CHECK(raw.call(vast) == "malformed");
  Step over_grpc = step;
  CHECK(outcome_of([&] { s.send(over_grpc); }) == "malformed");
  CHECK(s.length_of(1) == 0);
  CHECK(raw.call(step) == "accepted");
}

TEST_CASE("A client that scribbles on its lane harms only itself", "[lane]") {
  Scheduler bystander(shared_lanes().daemon);
  client::Lane lane = bystander.session.lane(shared_lanes().path);
  Scheduler s(shared_lanes().daemon);
  RawLane raw(shared_lanes().path);
  CHECK(ftruncate(raw.memory.get(), 0) != 0);

  // A good step in every slot, with bytes changed here and there while the daemon reads them.
  const Step step = in_lane(s.make_step({rewinding(row(1, 0))}));
  lane::Header& header = raw.mapping->header();
  std::mt19937 random(1);
  for (uint32_t round = 0; round < 100; ++round) {
    REQUIRE(step.SerializeToArray(raw.mapping->space().data(), 1024));
    std::ranges::fill(header.requests,
                      lane::Request{{0, step.ByteSizeLong()}, {1024, 8192}, {16384, 8192}, raw.refusals});
    header.requested.ring(raw.sent += lane::kSlots, raw.socket.get());
    reinterpret_cast<char*>(header.requests)[random() % sizeof header.requests] ^= static_cast<char>(random());
    raw.mapping->space()[random() % step.ByteSizeLong()] ^= static_cast<std::byte>(random());
    run(bystander, lane, bystander.make_step({row(1, round)}));
    for (uint64_t seen = 0; (seen = header.answered.count) != raw.sent;) {
      REQUIRE(header.answered.listen(seen, raw.socket.get(), 30s) == lane::Heard::kRing);
    }
    raw.refusals += std::ranges::count(header.answers, lane::Outcome::kRefused, &lane::Answer::outcome);
  }
  CHECK(raw.refusals > 10);

  header.requested.ring(GENERATE(0, 1'000'000), raw.socket.get());
  CHECK(header.answered.listen(raw.sent, raw.socket.get(), 30s) == lane::Heard::kHangUp);
  run(bystander, lane, bystander.make_step({row(1, 100)}));
}

TEST_CASE("Lanes are limited in number, sleep when idle, and are freed when their client goes", "[lane]") {
  const WithLanes lanes({"--max-lanes", "1"});
  Scheduler s(lanes.daemon);
  const auto open = [&] { return outcome_of([&] { s.session.lane(lanes.path); }); };
  {
    RawLane raw(lanes.path);
    CHECK(open() == "no-slots");
    CHECK(eventually([&] { return raw.mapping->header().requested.listener_sleeps == 1; }));
    CHECK(raw.call(in_lane(s.make_step({row(1, 0)}))) == "accepted");
    raw.mapping->header().requested.ring(lane::kSlots, raw.socket.get());  // it leaves with steps unanswered
  }
  CHECK(eventually([&] { return open() == "accepted"; }));
}

TEST_CASE("A lane does not hold up a stop, and its client hears of the daemon's end", "[lane]") {
  WithLanes lanes;
  const int signal = GENERATE(SIGTERM, SIGKILL);
  client::Session session = client::Client(lanes.daemon.address()).open("a");
  client::Lane lane = session.lane(lanes.path);
  lanes.daemon.signal(signal);
  const Finished finished = lanes.daemon.wait();
  CHECK(finished.code == (signal == SIGTERM ? 0 : -SIGKILL));
  CHECK(finished.err.find("still busy") == std::string::npos);
  CHECK(std::filesystem::exists(lanes.path) == (signal == SIGKILL));

  Step step;
  lane.send(step);
  CHECK(outcome_of([&] { lane.receive(); }) == "outcome unknown");
  CHECK(outcome_of([&] { session.lane(lanes.path); }) == "outcome unknown");
  const Daemon successor({"--lane", lanes.path});
  check_fails(Process("attnd", daemon_flags() + Words{"--lane", lanes.path}).wait(), 1, "in use");
}

}  // namespace
}  // namespace attnd::testing
