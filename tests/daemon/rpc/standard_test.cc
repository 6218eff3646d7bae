// gRPC's health and reflection, as bytes.
#include <grpcpp/channel.h>
#include <grpcpp/support/sync_stream.h>

#include <csignal>
#include <list>

#include "attnd/server/rpc/call.h"
#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

const std::string kService = "attnd.v1.AttentionService";
const std::string kCheck = "/grpc.health.v1.Health/Check";
const std::string kServing = "\x08\x01";
const std::string kNotServing = "\x08\x02";

std::string field(int number, const std::string& text) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(text.size())} + text;
}

class Watch {
 public:
  Watch(const client::Client& client, const std::string& request) {
    const grpc::internal::RpcMethod method("/grpc.health.v1.Health/Watch", grpc::internal::RpcMethod::SERVER_STREAMING);
    const grpc::Slice slice(request);
    replies_.reset(grpc::internal::ClientReaderFactory<grpc::ByteBuffer>::Create(
        client.channel().get(), method, &context_, grpc::ByteBuffer(&slice, 1)));
  }

  std::string next() {
    grpc::ByteBuffer reply;
    grpc::Slice slice;
    return replies_->Read(&reply) && reply.DumpToSingleSlice(&slice).ok() ? std::string(slice.begin(), slice.end())
                                                                          : "ended";
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<grpc::ByteBuffer>> replies_;
};

TEST_CASE("Health answers for the daemon and the contract's service") {
  const client::Client client(shared_daemon().address());
  CHECK(raw_call(client, kCheck, "") == kServing);
  CHECK(raw_call(client, kCheck, field(1, kService)) == kServing);
  CHECK_THROWS_WITH(raw_call(client, kCheck, field(1, "other")), ContainsSubstring("no such service"));
  CHECK(Watch(client, field(1, "other")).next() == "\x08\x03");
  CHECK(outcome_of([&] { raw_call(client, kCheck, "\xff"); }) == "malformed");
}

TEST_CASE("One health call too many ends the oldest, and the rest hear of a stop", "[overload]") {
  Daemon daemon;
  const client::Client client(daemon.address());
  std::list<Watch> watches;
  for (size_t i = 0; i <= server::Calls::kMostProbes; ++i) REQUIRE(watches.emplace_back(client, "").next() == kServing);
  CHECK(watches.front().next() == "ended");
  watches.pop_front();
  daemon.signal(SIGTERM);
  for (Watch& watch : watches) {
    CHECK(watch.next() == kNotServing);
    CHECK(watch.next() == "ended");
  }
}

TEST_CASE("Reflection gives the contract, and takes only small requests") {
  const client::Client client(shared_daemon().address());
  const std::string version = GENERATE("v1", "v1alpha");
  const auto ask = [&](const std::string& request) {
    return raw_call(client, "/grpc.reflection." + version + ".ServerReflection/ServerReflectionInfo", request);
  };
  CHECK(ask(field(7, "")) == field(2, field(7, "")) + field(6, field(1, field(1, kService))));
  for (const std::string& request : {field(3, "attention.proto"), field(4, kService), field(4, "attnd.v1.Row")}) {
    CHECK_THAT(ask(request), ContainsSubstring("StreamAppendAttend"));
  }
  CHECK_THAT(ask(field(4, "google.protobuf.FileOptions")), ContainsSubstring("not in attention.proto"));

  std::string largest;
  while (largest.size() < 4096) largest += field(7, "");
  CHECK_THAT(ask(largest), ContainsSubstring(kService));
  CHECK(outcome_of([&] { ask(largest + '\0'); }) == "over-limit");
}

}  // namespace
}  // namespace attnd::testing
