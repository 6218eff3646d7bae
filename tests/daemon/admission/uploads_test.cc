// Whose uploads are cancelled when too many bytes are arriving: the ledger by itself, and then in a daemon.
#include "attnd/server/net/upload_limit.h"

#include <future>
#include <list>

#include "attnd/server/net/capacity.h"
#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using server::Peer;
using server::UploadLimit;

constexpr uint64_t kMebibyte = 1 << 20;
constexpr uint64_t kForgiven = 1024;  // at each account
const Peer kOne = "one";
const Peer kOther = "other";

struct Upload : UploadLimit::Reader {
  Upload(UploadLimit& uploads, const Peer& peer) : Reader(uploads, peer, [this] { ++cancellations; }) { begin(); }

  int cancellations = 0;
};

// Over several accounts, as a long upload comes.
void receive(UploadLimit& uploads, const Peer& peer, uint64_t mebibytes) {
  for (uint64_t i = 0; i < mebibytes; ++i) uploads.account({{peer, kMebibyte + kForgiven}});
}

TEST_CASE("A call's peer gives the host and the port of its connection", "[overload]") {
  CHECK(server::peer_in("ipv4:10.0.0.1:40000") == "10.0.0.1:40000");
  CHECK(server::peer_in("ipv6:%5B::ffff:10.0.0.1%5D:40000") == "10.0.0.1:40000");
  CHECK(server::peer_in("ipv6:%5Bfe80::1%25eth0%5D:65535") == "fe80::1:65535");
  CHECK(server::peer_in("ipv6:[::1]:80") == "::1:80");
  CHECK(server::peer_in("unix:1234") == "1234");
}

TEST_CASE("Uploads fill their limit to the byte, and are cancelled once past it", "[overload]") {
  UploadLimit uploads(100 * kMebibyte);
  const Upload upload(uploads, kOne);
  receive(uploads, kOne, 100);
  CHECK(uploads.bytes() == 100 * kMebibyte);
  CHECK(upload.cancellations == 0);
  uploads.account({{kOne, kForgiven + 1}});
  CHECK(upload.cancellations == 1);
  receive(uploads, kOne, 1);
  CHECK(upload.cancellations == 1);
  CHECK(uploads.bytes() == 0);
}

TEST_CASE("Only the connection with the most arriving loses uploads, and only its long ones", "[overload]") {
  UploadLimit uploads(100 * kMebibyte);
  const Upload idle(uploads, "third");
  const Upload smaller(uploads, kOther);
  const Upload larger(uploads, kOne);
  receive(uploads, kOther, 40);
  receive(uploads, kOne, 50);
  const Upload recent(uploads, kOne);
  receive(uploads, kOne, 20);
  CHECK(larger.cancellations == 1);
  CHECK(idle.cancellations + smaller.cancellations + recent.cancellations == 0);
}

TEST_CASE("A whole request takes room until it is parsed", "[overload]") {
  UploadLimit uploads(100 * kMebibyte);
  Upload whole(uploads, kOne);
  receive(uploads, kOne, 60);
  whole.end(60 * kMebibyte);
  CHECK(uploads.bytes() == 60 * kMebibyte);
  const bool is_parsed = GENERATE(false, true);
  if (is_parsed) whole.free();
  const Upload next(uploads, kOther);
  receive(uploads, kOther, 41);
  CHECK(next.cancellations == (is_parsed ? 0 : 1));
}

TEST_CASE("A stream of ordinary steps outlasts many uploads that are each smaller than its own", "[overload]") {
  UploadLimit uploads(100 * kMebibyte);
  Upload stream(uploads, kOne);
  const uint64_t latest = GENERATE(as<uint64_t>(), 100, 6 * kMebibyte, 33 * kMebibyte);
  stream.end(latest);
  stream.begin();
  uploads.account({{kOne, latest}});
  receive(uploads, kOne, 6);
  std::list<Upload> flood;
  for (int i = 0; i < 50; ++i) {
    flood.emplace_back(uploads, std::to_string(i));
    receive(uploads, std::to_string(i), 3);
  }
  CHECK(stream.cancellations == (latest > 32 * kMebibyte ? 1 : 0));
  CHECK(uploads.bytes() <= 103 * kMebibyte);
}

TEST_CASE("Whole requests that fill the limit leave room for a small upload", "[overload]") {
  UploadLimit uploads(100 * kMebibyte);
  Upload whole(uploads, kOne);
  whole.end(100 * kMebibyte);
  const Upload small(uploads, kOther);
  receive(uploads, kOther, 12);
  CHECK(small.cancellations == 0);
  receive(uploads, kOther, 1);
  CHECK(small.cancellations == 1);
}

TEST_CASE("Requests that were handed over do not add up against an idle stream beside them", "[overload]") {
  UploadLimit uploads(10 * kMebibyte);
  const Upload idle(uploads, kOne);
  Upload busy(uploads, kOne);
  for (int i = 0; i < 10'000; ++i) {
    uploads.account({{kOne, kMebibyte + kMebibyte / 100}});
    busy.end(kMebibyte);
    busy.begin();
  }
  CHECK(idle.cancellations + busy.cancellations == 0);
  CHECK(uploads.bytes() == 0);
}

TEST_CASE("gRPC's own limit is above all that the flags let clients send", "[overload]") {
  server::Flags flags;
  flags.load.calls = GENERATE(1, 512, 16384);
  flags.load.connections = GENERATE(1, 1024, 4096);
  const server::Capacity capacity = server::capacity_for(flags);
  const uint64_t windows = capacity.calls.value * kMebibyte / 2;
  const uint64_t too_small_to_cancel = capacity.connections.value * kMebibyte;
  CHECK(capacity.grpc_bytes > capacity.arriving_bytes.value + windows + too_small_to_cancel);
}

TEST_CASE("A flood of uploads costs its sender those calls, and others are served", "[overload]") {
  const TempFolder folder;
  const std::string address = GENERATE(true, false) ? "127.0.0.1:0" : "unix:" + folder.path("socket");
  const Daemon daemon({"--listen", address, "--max-arriving-bytes=1"});
  Scheduler s(daemon);
  client::Stream idle = s.session.stream();
  const client::Client hog(daemon.address());
  const std::string request(60 * kMebibyte, '\0');
  std::atomic<int> told_why = 0;
  std::list<std::future<void>> flood;
  for (int i = 0; i < 8; ++i) {
    flood.push_back(std::async(std::launch::async, [&] {
      try {
        raw_call(hog, "/attnd.v1.AttentionService/AppendAttend", request);
      } catch (const std::exception& error) {
        told_why += std::string_view(error.what()).find("--max-arriving-bytes") != std::string_view::npos ? 1 : 0;
      }
    }));
  }
  flood.clear();
  CHECK(told_why > 0);
  CHECK(s.metric("drops_total") >= told_why);

  Step step = s.make_step({row(1, 0)});
  idle.send(step);
  s.check(step, idle.receive());
  CHECK(eventually([&] { return s.metric("arriving_bytes") == 0; }));
}

}  // namespace
}  // namespace attnd::testing
