// Clients that ask for too much, stop reading, give up or vanish.
#include <grpcpp/create_channel.h>
#include <sys/socket.h>

#include <csignal>
#include <future>
#include <list>
#include <thread>

#include "attnd/proto/attention.grpc.pb.h"
#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

// A connection that takes only a little of a reply until it is asked to read.
std::shared_ptr<grpc::Channel> narrow_channel(const Daemon& daemon) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel(daemon.address(), grpc::InsecureChannelCredentials(), arguments);
}

// Sends the step again and again, and reads nothing.
class DeafStream {
 public:
  DeafStream(const Daemon& daemon, const Step& step)
      : stub_(narrow_channel(daemon)), stream_(stub_.StreamAppendAttend(&context_)) {
    sender_ = std::async(std::launch::async, [this, step] {
      while (stream_->Write(step)) continue;
    });
  }
  ~DeafStream() { context_.TryCancel(); }

  bool was_ended() const { return sender_.wait_for(0s) == std::future_status::ready; }
  grpc::Status status() {
    for (Reply reply; stream_->Read(&reply);) continue;
    return stream_->Finish();
  }

 private:
  v1::AttentionService::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<Step, Reply>> stream_;
  std::future<void> sender_;
};

// By default, enough work to fill the daemon's horizon on any backend.
Step long_step(Scheduler& s, uint64_t sequences = 16, uint32_t context = 1 << 20) {
  std::vector<v1::Row> rows;
  for (uint64_t id = 100; id < 100 + sequences; ++id) {
    rows.push_back(with_pages(row(id, context - 1), std::vector<uint32_t>(context / kPageSize)));
  }
  Step step = s.make_step(rows);
  step.clear_k();
  step.clear_v();
  return step;
}

TEST_CASE("Calls are limited in number, and one past the limit is refused at once", "[overload]") {
  const Daemon daemon({"--max-calls", "3"});
  Scheduler s(daemon);
  Step step = s.make_step({rewinding(row(1, 0))});
  std::list<client::Stream> streams;
  const auto open_stream = [&] {
    streams.push_back(s.session.stream());
    streams.back().send(step);
    return outcome_of([&] { streams.back().receive(); });
  };
  for (int i = 0; i < 3; ++i) REQUIRE(open_stream() == "accepted");
  CHECK(open_stream() == "no-slots");
  CHECK_THROWS_WITH(s.session.list(), ContainsSubstring("--max-calls"));
  CHECK(raw_call(s.client, "/grpc.health.v1.Health/Check", "") == "\x08\x01");
  streams.pop_front();
  CHECK(eventually([&] { return open_stream() == "accepted"; }));
}

TEST_CASE("Connections are limited in number, and one that says nothing loses its place", "[overload]") {
  const TempFolder folder;
  const std::string address = GENERATE(true, false) ? "127.0.0.1:0" : "unix:" + folder.path("socket");
  const Daemon daemon({"--listen", address, "--max-connections", "3", "--peer-timeout", "4s"});
  Scheduler s(daemon);
  const auto newcomer = [&] { return outcome_of([&] { client::Client(daemon.address()).describe(); }); };
  std::optional<Scheduler> second(daemon);
  const lane::FileDescriptor silent = connect_to(daemon.address());
  CHECK(newcomer() == "outcome unknown");
  CHECK(s.metric("drops_total") >= 1);
  CHECK(s.metric("connections") == 3);
  second.reset();
  CHECK(eventually([&] { return s.metric("connections") == 1; }));
  CHECK(newcomer() == "accepted");
}

TEST_CASE("Clients that do not read lose their calls when memory is short, and others are served", "[overload]") {
  const Daemon daemon({"--max-queued-bytes", "4MiB", "--flow-window", GENERATE("fixed", "adaptive")});
  Scheduler hog(daemon);
  Scheduler s(daemon);
  std::list<DeafStream> deaf;
  for (int i = 0; i < 3; ++i) deaf.emplace_back(daemon, hog.make_bulky_step());
  REQUIRE(eventually([&] { return s.metric("queued_bytes") > 3 << 20; }));

  for (uint32_t position = 0; position < 20; ++position) s.run({row(2, position)});
  CHECK(s.metric("queued_bytes") <= 5 << 20);
  CHECK(eventually([&] { return outcome_of([&] { s.run(s.make_bulky_step()); }) == "accepted"; }));
  REQUIRE(eventually([&] { return std::ranges::any_of(deaf, &DeafStream::was_ended); }));
  CHECK(std::ranges::find_if(deaf, &DeafStream::was_ended)->status().error_code() == grpc::RESOURCE_EXHAUSTED);
  deaf.clear();
  CHECK(eventually([&] { return s.metric("queued_bytes") == 0; }));
}

TEST_CASE("By default a client may send 512 KiB ahead, on a call and on its connection", "[overload]") {
  using namespace std::string_literals;
  const Daemon daemon;
  const lane::FileDescriptor socket = connect_to(daemon.address());
  const std::string preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"s;  // and empty settings
  REQUIRE(write(socket.get(), preface.data(), preface.size()) > 0);

  std::string frames;
  const auto arrives = [&](const std::string& bytes) {
    return eventually([&] {
      std::array<char, 256> piece;
      frames.append(piece.data(), std::max<ssize_t>(recv(socket.get(), piece.data(), piece.size(), MSG_DONTWAIT), 0));
      return frames.find(bytes) != std::string::npos;
    });
  };
  CHECK(arrives("\0\4\0\x08\0\0"s));                    // SETTINGS_INITIAL_WINDOW_SIZE is 0x80000
  CHECK(arrives("\0\0\4\x08\0\0\0\0\0\0\x07\0\x01"s));  // WINDOW_UPDATE adds 0x70001 to the connection's 0xffff
}

TEST_CASE("Clients that read are only held back when memory is short", "[overload]") {
  const Daemon daemon({"--max-queued-bytes", "2MiB"});
  const auto pipeline = [&] {
    Scheduler s(daemon);
    Step step = s.make_bulky_step();
    client::Stream stream = s.session.stream();
    for (int i = 0; i < 50; ++i) stream.send(step);
    while (stream.in_flight() > 0) s.check(step, stream.receive());
  };
  std::array<std::future<void>, 3> clients;
  for (auto& each : clients) each = std::async(std::launch::async, pipeline);
  for (auto& each : clients) CHECK_NOTHROW(each.get());
}

TEST_CASE("A lane that needs the memory of its own earlier steps answers those first", "[overload]") {
  const TempFolder folder;
  const Daemon daemon({"--max-queued-bytes=1MiB", "--max-rows=1024", "--lane", folder.path("lane")});
  Scheduler s(daemon);
  Step step = long_step(s, 960, kPageSize);
  client::Lane lane = s.session.lane(folder.path("lane"));
  for (int i = 0; i < 8; ++i) lane.send(step);
  for (int i = 0; i < 8; ++i) CHECK_NOTHROW(lane.receive());
}

TEST_CASE("A step that waits for memory keeps its lease, and one that will be refused does not wait", "[overload]") {
  const Daemon daemon({"--test-hang-after=0", "--stall-timeout=10m", "--max-queued-bytes=1MiB"});
  Scheduler hog(daemon);
  client::Stream busy = hog.session.stream();
  Step blocker = hog.make_bulky_step();
  busy.send(blocker);
  REQUIRE(eventually([&] { return hog.metric("steps_total") == 1; }));

  Scheduler s(daemon);
  s.open_unrenewed(1s);
  CHECK(outcome_of([&] { s.run({row(1, 1'000'000)}); }) == "no-sequence");
  CHECK(outcome_of([&] { s.run(s.make_bulky_step()); }) == "no-slots");
  CHECK(s.session.list().empty());
}

TEST_CASE("A compressed request is not inflated", "[overload]") {
  Scheduler s;
  grpc::ClientContext context;
  context.set_compression_algorithm(GENERATE(GRPC_COMPRESS_GZIP, GRPC_COMPRESS_DEFLATE));
  Reply reply;
  const auto status =
      v1::AttentionService::Stub(s.client.channel()).AppendAttend(&context, s.make_bulky_step(), &reply);
  CHECK(status.error_code() == grpc::UNIMPLEMENTED);
  CHECK(s.length_of(1) == 0);
}

TEST_CASE("A step that waits for its turn is dropped if its caller goes, and keeps its lease if not", "[overload]") {
  const TempFolder folder;
  const Daemon daemon(
      {"--test-hang-after=0", "--stall-timeout=10m", "--max-message-bytes=4MiB", "--lane", folder.path("lane")});
  Scheduler hog(daemon);
  client::Stream busy = hog.session.stream();
  Step blocker = long_step(hog);
  busy.send(blocker);
  REQUIRE(eventually([&] { return hog.metric("steps_total") == 1; }));

  Scheduler s(daemon);
  Step step = s.make_step({row(1, 0)});
  const auto waiting = [&](double count) { return eventually([&] { return s.metric("waiting_steps") == count; }); };
  CHECK_THROWS_WITH(s.send(step = s.make_step({row(1, 0)}, kLayers)), ContainsSubstring("malformed"));
  step.set_layer(0);
  s.session = client::Client(daemon.address(), 300ms, {}, /*reconnect_timeout=*/{}).open(s.name);
  CHECK(outcome_of([&] { s.session.step(step); }) == "outcome unknown");
  CHECK(outcome_of([&] { s.run({row(1, 5)}); }) == "no-sequence");
  CHECK(waiting(0));

  s.open_unrenewed(1s);
  {
    client::Stream stream = s.session.stream();
    stream.send(step);
    client::Lane lane = s.session.lane(folder.path("lane"));
    lane.send(step);
    CHECK(waiting(2));
    std::this_thread::sleep_for(1500ms);
  }
  CHECK(waiting(0));
  CHECK(s.session.list().empty());
  CHECK(s.metric("steps_total") == 1);
  CHECK(eventually([&] { return s.metric("drops_total") == 3; }));

  client::Stream fenced = s.session.stream();
  fenced.send(step);
  CHECK(waiting(1));
  s.client.open(s.name);
  CHECK(outcome_of([&] { fenced.receive(); }) == "stale-handle");
}

TEST_CASE("A fork and a release wait for their turn, but a lease's renewal does not", "[overload]") {
  const Daemon daemon({"--test-hang-after=1", "--stall-timeout=10m", "--max-message-bytes=4MiB"});
  Scheduler s(daemon);
  s.run({row(1, 0)});
  Scheduler hog(daemon);
  client::Stream busy = hog.session.stream();
  Step blocker = long_step(hog);
  busy.send(blocker);
  REQUIRE(eventually([&] { return hog.metric("steps_total") == 2; }));

  s.session.release({});
  const bool forks = GENERATE(true, false);
  auto waiting = std::async(std::launch::async, [&] {
    return outcome_of([&] { forks ? s.session.fork(1, {2}) : void(s.session.release({1})); });
  });
  CHECK(eventually([&] { return s.metric("waiting_steps") == 1; }));
  CHECK(s.client.open(s.name).list().size() == 1);
  CHECK(waiting.get() == "stale-handle");
}

TEST_CASE("A client that has stopped loses its connection, with replies on their way or none", "[overload]") {
  const TempFolder folder;
  const std::string address = GENERATE(true, false) ? "127.0.0.1:0" : "unix:" + folder.path("socket");
  const Words load = GENERATE(Words{"top"}, Words{"load", "--context=2", "--rows=32", "--q-heads=64", "--depth=256"});
  const Daemon daemon({"--listen", address, "--peer-timeout", "2s"});
  const auto metric = [&](const std::string& name) { return client::Client(daemon.address()).metrics().at(name); };
  Process stopped("attnctl", load + Words{"--address", daemon.address()});
  REQUIRE(eventually(
      [&] { return load[0] == "top" ? metric("attnd_connections") >= 2 : metric("attnd_steps_total") > 99; }));
  std::this_thread::sleep_for(100ms);
  stopped.signal(SIGSTOP);
  CHECK(eventually([&] { return metric("attnd_connections") == 1; }));
  CHECK(eventually([&] { return metric("attnd_calls") == 1 && metric("attnd_queued_bytes") == 0; }));
}

TEST_CASE("An idle client keeps its connection, however short the timeout", "[overload]") {
  const Daemon daemon({"--peer-timeout", "1s"});
  Scheduler s(daemon);
  client::Stream stream = s.session.stream();
  Step step = s.make_step({row(1, 0)});
  std::this_thread::sleep_for(5500ms);
  stream.send(step);
  CHECK_NOTHROW(stream.receive());
}

TEST_CASE("A stream that is not read does not hold up a stop", "[overload]") {
  Daemon daemon({"--drain-timeout", "500ms"});
  Scheduler s(daemon);
  const DeafStream deaf(daemon, s.make_bulky_step());
  REQUIRE(eventually([&] { return s.metric("steps_total") >= 64; }));
  daemon.signal(SIGTERM);
  const Finished finished = daemon.wait();
  CHECK(finished.code == 0);
  CHECK_THAT(finished.err, !ContainsSubstring("still busy"));
}

}  // namespace
}  // namespace attnd::testing
