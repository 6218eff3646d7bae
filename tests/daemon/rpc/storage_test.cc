// What the wire adds to groups, prefixes, the host tier and saved caches.
#include <csignal>

#include "attnd/proto/attention.grpc.pb.h"
#include "attnd/tests/daemon/harness/chat.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using Stub = v1::AttentionService::Stub;

double metric(const client::Client& client, const std::string& name) { return client.metrics().at("attnd_" + name); }

TEST_CASE("One client adopts what another has published, from either tier, and the metrics count it", "[storage]") {
  const Daemon daemon(chat_flags(8, "1MiB"));
  const client::Client client(daemon.address());
  const Text prompt = extended({}, 70, 1);
  Chat first(daemon.address(), "first");
  first.write(1, prompt);
  CHECK(first.session.publish(1, keys_of(prompt)) == 64);
  first.session.close();
  CHECK(metric(client, "pages_in_use") == 0);
  CHECK(metric(client, "prefix_pages") == 8);
  CHECK(metric(client, "pool_cached_bytes") > 0);

  Chat second(daemon.address(), "second");
  second.write(1, extended({}, 8 * kPageSize, 2));
  CHECK(metric(client, "prefix_spilled_pages_total") == 8);
  CHECK(outcome_of([&] { second.adopt(2, prompt); }) == "no-pages");
  second.session.swap_out({1});
  CHECK(second.session.list().at(0).swapped());
  CHECK(metric(client, "host_used_bytes") > 0);
  CHECK(second.adopt(2, extended(prompt, 30, 3)) == 64);
  second.write(2, prompt);
  CHECK(metric(client, "prefix_adopted_tokens_total") / metric(client, "prefix_sought_tokens_total") ==
        Approx(64. / 96));

  CHECK(client.drop_prefixes() == 8);
  CHECK(second.adopt(3, prompt) == 0);
  second.check_contents(2);
  CHECK(outcome_of([&] { second.session.adopt(3, "half a key"); }) == "malformed");
  CHECK(outcome_of([&] { second.session.publish(3, keys_of(prompt)); }) == "no-sequence");
}

TEST_CASE("A row that skips frees what its group has before it, and no other group's", "[storage]") {
  const Daemon daemon(chat_flags(16, "0"));
  Chat chat(daemon.address(), "chat");
  chat.write(1, extended({}, 20, 1));
  Step step;
  client::add_row(step, 1, 5 * kPageSize).set_skips(true);
  *step.mutable_k() = *step.mutable_v() = client::encode(std::vector<float>(32), {1, 2, 16}, v1::DTYPE_F32);
  chat.session.step(step);
  const v1::Sequence listed = chat.session.list().at(0);
  CHECK(std::vector{listed.firsts(0), listed.lengths(0), listed.firsts(1), listed.lengths(1), listed.pages()} ==
        std::vector<uint32_t>{80, 81, 0, 20, 3});
  step.mutable_rows(0)->set_position(100);
  CHECK(outcome_of([&] { chat.session.step(step); }) == "malformed");
}

TEST_CASE("A client that stalls in a save or a restore is cancelled, and its pages come back", "[storage]") {
  // The daemon reads 64 MiB ahead of its client, and takes in 32 MiB at a time.
  constexpr uint32_t kPages = 5120;
  constexpr uint32_t kTokens = 1024;
  const TempFolder folder;
  const Daemon daemon({"--pages", std::to_string(kPages), "--scheduler-pages=0", "--peer-timeout=1s"});
  Scheduler s(daemon);
  Step step = s.make_step({row(1, 0, kTokens)});
  step.clear_q();
  step.set_skip_read_back(true);
  for (uint32_t id = 0; id < kPages * kPageSize / kTokens; ++id) {
    step.mutable_rows(0)->set_sequence(id);
    s.send(step);
  }
  s.session.save(folder.path("saved"));

  Stub stub(s.client.another().channel());
  grpc::ClientContext saving;
  const auto reader = stub.Save(&saving, {});
  v1::SaveResponse piece;
  REQUIRE(reader->Read(&piece));
  s.session.close();
  CHECK(eventually([&] { return s.metric("drops_total") == 1 && s.free_pages() == kPages; }));
  while (reader->Read(&piece)) CHECK_FALSE(piece.has_contents());
  CHECK(reader->Finish().error_code() == grpc::DEADLINE_EXCEEDED);

  grpc::ClientContext restoring;
  const auto writer = stub.Restore(&restoring);
  const std::string saved = read_file(folder.path("saved"));
  v1::RestoreRequest request;
  for (size_t at = 0; at < saved.size() / 2; at += kMessageBytes / 2) {
    request.set_data(saved.substr(at, kMessageBytes / 2));
    REQUIRE(writer->Write(request));
  }
  CHECK(eventually([&] { return s.metric("drops_total") == 2 && s.free_pages() == kPages; }));
  CHECK(writer->Finish().error_code() == grpc::DEADLINE_EXCEEDED);
  CHECK(s.client.names().empty());
}

TEST_CASE("A save and a restore keep to the size of a message, and to the handle", "[storage]") {
  const TempFolder folder;
  const std::string path = folder.path("saved");
  const Daemon daemon(chat_flags(16, "0") + Words{"--max-message-bytes=32KiB"});
  Chat chat(daemon.address(), "chat");
  chat.write(1, extended({}, 40, 1));
  const client::Client client(daemon.address());
  for (const uint64_t id : {2, 3, 4, 5}) chat.write(id, extended({}, 40, id));
  const uint64_t bytes = chat.session.save(path).bytes();
  CHECK(bytes == std::filesystem::file_size(path));
  CHECK(bytes > 32 << 10);

  const client::Session fenced = std::exchange(chat.session, client.open("chat"));
  CHECK(outcome_of([&] { fenced.save(path); }) == "stale-handle");
  CHECK(outcome_of([&] { fenced.restore(path); }) == "stale-handle");
  v1::RestoreRequest request;
  request.set_data(read_file(path));
  CHECK(outcome_of([&] { ask<v1::RestoreResponse>(client, request); }) == "over-limit");

  chat.session.close();
  chat.session = client.open("another");
  CHECK(chat.session.restore(path).sequences() == 5);
  chat.check_lengths();
  chat.check_contents(5);
}

TEST_CASE("A restore that is prepared keeps its room, and changes nothing unless it is committed", "[storage]") {
  const TempFolder folder;
  const std::string path = folder.path("saved");
  const Daemon daemon(chat_flags(16, "0") + Words{"--max-sequences=1"});
  const client::Client client(daemon.address());
  Chat chat(daemon.address(), "chat");
  chat.write(1, extended({}, 40, 1));
  chat.session.publish(1, keys_of(chat.texts[1]));
  chat.session.save(path);
  chat.session.release({1});
  client.drop_prefixes();

  Chat other(daemon.address(), "other");
  const auto restore = [&](bool commits) {
    return chat.session.restore(path, [&] {
      CHECK(outcome_of([&] { other.write(1, extended({}, 1, 2)); }) == "no-slots");
      CHECK(metric(client, "prefix_pages") + metric(client, "sequences") == 0);
      return commits;
    });
  };
  CHECK(restore(false).sequences() == 0);
  CHECK(metric(client, "prefix_pages") + metric(client, "sequences") + metric(client, "pages_in_use") == 0);
  CHECK(restore(true).published_pages() == 4);
  chat.check_contents(1);

  v1::RestoreRequest request;
  request.set_commit(true);
  CHECK(outcome_of([&] { ask<v1::RestoreResponse>(client, request); }) == "malformed");
}

TEST_CASE("A restore that is still arriving at SIGTERM is refused", "[storage]") {
  const TempFolder folder;
  Daemon daemon;
  const client::Client client(daemon.address());
  client.save(folder.path("saved"));
  grpc::ClientContext context;
  const auto writer = Stub(client.channel()).Restore(&context);
  v1::RestoreRequest request;
  request.set_data(read_file(folder.path("saved")));
  REQUIRE(writer->Write(request));
  REQUIRE(eventually([&] { return metric(client, "calls") == 2; }));
  daemon.signal(SIGTERM);
  REQUIRE(eventually([&] { return daemon.err().find("draining") != std::string::npos; }));
  writer->WritesDone();
  CHECK(outcome_of([&] { client::throw_on_error(writer->Finish(), context); }) == "draining");
  CHECK(daemon.wait().code == 0);
}

}  // namespace
}  // namespace attnd::testing
