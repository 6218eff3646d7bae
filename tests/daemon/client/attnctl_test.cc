// attnctl's commands and exit codes.
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "attnd/client/safetensors.h"
#include "attnd/proto/attention.grpc.pb.h"
#include "attnd/tests/daemon/harness/chat.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

Finished attnctl(const Words& words, const std::string& address = shared_daemon().address()) {
  return Process("attnctl", words + Words{"--address", address}).wait();
}

nlohmann::json report_of(const Words& words, const std::string& address = shared_daemon().address()) {
  const Finished finished = attnctl(words + Words{"--json"}, address);
  INFO(finished.err);
  REQUIRE(finished.code == 0);
  return nlohmann::json::parse(finished.out);
}

// Reads back faithfully, but gives q for out.
class WrongDaemon : public v1::AttentionService::Service {
 public:
  using Context = grpc::ServerContext;

  grpc::Status Describe(Context*, const v1::DescribeRequest*, v1::DescribeResponse* reply) override {
    *reply = description_;
    return {};
  }
  grpc::Status Open(Context*, const v1::OpenRequest*, v1::OpenResponse*) override { return {}; }
  grpc::Status Close(Context*, const v1::CloseRequest*, v1::CloseResponse*) override {
    closed = true;
    return {};
  }
  grpc::Status StreamAppendAttend(Context*, grpc::ServerReaderWriter<Reply, Step>* stream) override {
    Reply reply;
    for (Step step; stream->Read(&step); stream->Write(reply)) {
      *reply.mutable_out() = step.q();
      *reply.mutable_k_rd() = step.k();
      *reply.mutable_v_rd() = step.v();
    }
    return {};
  }

  std::atomic<bool> closed = false;

 private:
  v1::DescribeResponse description_ = client::Client(shared_daemon().address()).describe();
};

// Sends the start of a saved cache, and then stalls or ends the stream.
class HaltingDaemon : public v1::AttentionService::Service {
 public:
  grpc::Status Save(grpc::ServerContext* context, const v1::SaveRequest*,
                    grpc::ServerWriter<v1::SaveResponse>* to) override {
    v1::SaveResponse piece;
    piece.set_data("the start");
    to->Write(piece);
    while (stalls && !context->IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return {};
  }

  std::atomic<bool> stalls = true;
};

TEST_CASE("status prints the daemon's description as text or JSON") {
  const Finished text = Process("attnctl", {"status"}, {"ATTND_ADDRESS=" + shared_daemon().address()}).wait();
  CHECK_THAT(text.out, ContainsSubstring("cache.free_pages       120\n"));
  const auto report = report_of({"status"});
  CHECK(report["backend"] == backend_name());
  CHECK(report["cache"]["dtype"] == "bf16");
  CHECK(report["cache"]["bytes"] == 2 << 20);
  CHECK(report["limits"]["rows"] == kMostRows);
}

TEST_CASE("attnctl tells bad usage from a daemon that is not there") {
  const TempFolder folder;
  const std::string nobody = "unix:" + folder.path("socket");
  CHECK_THAT(attnctl({"--help"}).out, ContainsSubstring("smoke") && ContainsSubstring("Exit codes"));
  check_fails(attnctl({}), 2, "give a command");
  check_fails(attnctl({"smok"}), 2, "smok");
  check_fails(attnctl({"load", "--clients", "0"}), 2, "--clients");
  check_fails(attnctl({"load", "--seconds", "nan"}), 2, "--seconds");
  check_fails(attnctl({"load", "--context", "100000"}), 2, "need 6250 pages");
  check_fails(attnctl({"run", "in", "out", "--scale", ""}), 2, "--scale");
  check_fails(attnctl({"run", "in", "out", "--softcap", "-1"}), 2, "--softcap");
  check_fails(attnctl({"run", "in", "out", "--k-scale", "0"}), 2, "--k-scale");
  check_fails(attnctl({"status"}, ""), 2, "--address");
  CHECK_THAT(attnctl({"load", "--help"}).out, ContainsSubstring("--json"));
  CHECK_THAT(attnctl({"status", "--timeout", "0", "--json"}).out, ContainsSubstring("\"exit_code\": 2"));
  const Finished absent = attnctl({"status", "--json"}, nobody);
  check_fails(absent, 3, "no answer from " + nobody);
  CHECK(nlohmann::json::parse(absent.out)["exit_code"] == 3);
}

TEST_CASE("A leading zero does not make a number octal") {
  CHECK(report_of({"load", "--context", "0100", "--steps", "08"})["context"] == 100);
}

TEST_CASE("A report that cannot be written is a failure") {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("attnctl");
  const Words words = {"-c", R"(exec "$0" status -a "$1" >/dev/full)", program, shared_daemon().address()};
  check_fails(Process("/bin/sh", words).wait(), 2, "No space left");
}

TEST_CASE("status, smoke and load know each group of layers") {
  const Daemon daemon({"--layer=window=8,count=2", "--layer=kv_heads=1,head_dim=48,v_dim=32,latent",
                       "--layer=kv_heads=3,head_dim=32,v_dim=16,chunk=16", "--layers=6", "--scheduler-pages=0",
                       "--host-cache-size=1MiB"});
  const auto report = report_of({"status"}, daemon.address());
  CHECK(report["groups"][0]["layers"] == "0-1,4-5");
  CHECK(report["groups"][1]["shape"] == "kv_heads=1,head_dim=48,v_dim=32,latent");
  CHECK(report["groups"][2]["shape"] == "kv_heads=3,head_dim=32,v_dim=16,chunk=16");
  CHECK(report["host"]["bytes"] > 0);
  CHECK(report_of({"smoke"}, daemon.address())["steps"] == 36);
  CHECK(report_of({"load", "--context=100", "--steps=20", "--depth=3"}, daemon.address())["steps"] == 20);
}

TEST_CASE("An operator lists, saves, closes, drops and restores") {
  const TempFolder folder;
  const std::string path = folder.path("saved");
  const Daemon daemon(chat_flags(32, "1MiB"));
  const auto report = [&](const Words& words) { return report_of(words, daemon.address()); };
  Chat chat(daemon.address(), "chat");
  for (const uint64_t id : {1, 2}) chat.write(id, extended({}, 40, id));
  chat.session.publish(1, keys_of(chat.texts[1]));
  chat.session.swap_out({2});
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  CHECK(report({"names"})["names"][0]["idle_s"] >= 0.02);
  const auto listed = report({"sequences", "chat"})["sequences"];
  CHECK(listed[0]["idle_s"] >= 0.02);
  CHECK((listed[0]["place"] == "pool" && listed[1]["place"] == "host" && listed[1]["tokens"] == 40));
  CHECK(report({"top", "--count=1", "--interval=0.01"})["host_pct"] > 0);

  CHECK(report({"save", path})["published_pages"] == 4);
  check_fails(attnctl({"restore", path}, daemon.address()), 4, "sequence-exists");
  CHECK(report({"close", "chat"})["sequences"] == 2);
  for (const char* command : {"close", "sequences"})
    check_fails(attnctl({command, "chat"}, daemon.address()), 2, "no such name");
  CHECK(report({"drop-prefixes"})["pages"] == 4);
  check_fails(attnctl({"restore", folder.write("cut", read_file(path).substr(0, 999))}, daemon.address()), 4,
              "cut short");
  check_fails(attnctl({"restore", folder.path("absent")}, daemon.address()), 2, "No such file");

  CHECK(report({"restore", path})["sequences"] == 2);
  chat.session = client::Client(daemon.address()).open("chat");
  CHECK(chat.adopt(3, chat.texts[1]) == 32);
  for (const uint64_t id : {1, 2, 3}) chat.check_contents(id);
}

TEST_CASE("A save that is killed, cut off or out of room leaves the older file whole") {
  const TempFolder folder;
  const std::string path = folder.write("saved", "the older one");
  const std::string partial = path + ".partial";
  HaltingDaemon halting;
  const std::string address = "unix:" + folder.path("socket");
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort(address, grpc::InsecureServerCredentials())
                          .RegisterService(&halting)
                          .BuildAndStart();
  for (const int signal : {SIGINT, SIGKILL}) {
    Process saver("attnctl", {"save", path, "--address", address});
    REQUIRE(eventually([&] { return read_file(partial) == "the start"; }));
    saver.signal(signal);
    CHECK(saver.wait().code == (signal == SIGINT ? 130 : -SIGKILL));
    CHECK(std::filesystem::exists(partial) == (signal == SIGKILL));
  }
  halting.stalls = false;
  check_fails(attnctl({"save", path}, address), 3, "ended without");

  Scheduler s;
  s.run({row(1, 0, 40)});
  const std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("attnctl");
  const Words limited = {"-c", R"(ulimit -f 8; exec "$0" save "$1" -a "$2")", program, path, shared_daemon().address()};
  check_fails(Process("/bin/sh", limited).wait(), 2, "File too large");
  CHECK(read_file(path) == "the older one");
  CHECK_FALSE(std::filesystem::exists(partial));
}

TEST_CASE("smoke passes, and leaves nothing behind") {
  const auto report = report_of({"smoke"});
  CHECK(report["steps"] == 18);
  CHECK(report["max_relative_error"] <= 1e-2);
  CHECK(Scheduler().free_pages() == kFreePages);
}

TEST_CASE("smoke and load work on an fp8 cache, and smoke cleans up after a refusal") {
  const Daemon daemon({"--kv-dtype", "fp8", "--pages", "12", "--max-names", "2"});
  CHECK(report_of({"smoke"}, daemon.address())["ok"] == true);
  CHECK(report_of({"load", "--context", "64", "--steps", "5"}, daemon.address())["steps"] == 5);
  Scheduler s(daemon);
  s.run({row(1, 0)});
  check_fails(attnctl({"smoke"}, daemon.address()), 4, "no-pages");
  CHECK(Scheduler(daemon).free_pages() == 3);
}

TEST_CASE("smoke fails on a wrong answer, and still closes its name") {
  const TempFolder folder;
  const std::string address = "unix:" + folder.path("socket");
  WrongDaemon wrong;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort(address, grpc::InsecureServerCredentials())
                          .RegisterService(&wrong)
                          .BuildAndStart();
  check_fails(attnctl({"smoke"}, address), 1, "token 0 is off by");
  CHECK(wrong.closed);
}

TEST_CASE("run gives the reference's results, however it cuts the file into steps") {
  const auto [chunk, queries, steps] = GENERATE(table<int, uint32_t, int>({{1024, 40, 1}, {1, 40, 40}, {16, 5, 4}}));
  const TempFolder folder;
  Scheduler s;
  Step whole = s.make_step({row(0, 0, 40)});
  Step last = s.make_step({row(0, 40 - queries, queries)});
  last.mutable_options()->set_window(9);
  last.mutable_options()->set_scale(0.25);
  const std::vector<float> sinks = {1, 2, 3, 4};
  last.mutable_options()->mutable_sinks()->Assign(sinks.begin(), sinks.end());
  client::write_safetensors(
      folder.path("in"),
      {{{"q", last.q()}, {"k", whole.k()}, {"v", whole.v()}, {"sinks", client::encode(sinks, {4}, v1::DTYPE_F32)}}});

  CHECK(report_of({"run", folder.path("in"), folder.path("out"), "--chunk", std::to_string(chunk), "--window", "9",
                   "--scale", "0.25"})["steps"] == steps);
  auto results = client::read_safetensors(folder.path("out"), {"out", "lse", "k_rd", "v_rd"}).tensors;
  Reply reply;
  *reply.mutable_out() = results.at("out");
  *reply.mutable_lse() = results.at("lse");
  *reply.mutable_k_rd() = results.at("k_rd");
  *reply.mutable_v_rd() = results.at("v_rd");
  whole.clear_q();
  last.clear_k();
  CHECK_NOTHROW(s.check(whole, reply));
  CHECK_NOTHROW(s.check(last, reply));
  CHECK(s.free_pages() == kFreePages);
}

TEST_CASE("A run that fails leaves the earlier output as it was") {
  const TempFolder folder;
  const Step step = Scheduler().make_step({row(0, 0, 2)});
  const std::string in = folder.path("in");
  const std::string out = folder.write("out", "earlier");
  const auto run_on = [&](const std::map<std::string, v1::Tensor>& tensors, const Words& words) {
    client::write_safetensors(in, {tensors});
    return attnctl(Words{"run", in} + words);
  };
  const std::map<std::string, v1::Tensor> good = {{"q", step.q()}, {"k", step.k()}, {"v", step.v()}};
  check_fails(attnctl({"run", in, out}), 2, "No such file");
  check_fails(attnctl({"run", folder.write("text", "some words of text"), out}), 2, "not a safetensors file");
  check_fails(run_on({{"q", step.q()}, {"k", step.k()}}, {out}), 2, "no tensor named v");
  check_fails(run_on({{"q", step.q()}, {"k", step.k()}, {"v", client::slice(step.v(), 0, 1)}}, {out}), 2, "2, 2 and 1");
  check_fails(run_on(good, {out, "--layer", "9"}), 4, "layer is 9");
  check_fails(run_on(good, {in}), 2, "it is the input");
  check_fails(run_on(good, {folder.path("absent/out")}), 2, "No such file");
  CHECK(read_file(out) == "earlier");
}

TEST_CASE("load reports the steps that it ran") {
  const auto report = report_of({"load", "--clients=3", "--rows=2", "--context=100", "--depth=4", "--steps=20"});
  CHECK(report["steps"] == 60);
  const double rate = report["steps_per_second"];
  CHECK(rate == Approx(60 / report["seconds"].get<double>()));
  CHECK(report["gb_per_second"].get<double>() == Approx(rate * 2 * 100 * 2 * kKvHeads * kHeadDim * 2 / 1e9));
  CHECK(report["p50_us"] <= report["p99_us"]);
  CHECK(report_of({"load", "--context=100", "--seconds=0.1"})["seconds"] >= 0.1);
  CHECK(Scheduler().free_pages() == kFreePages);
}

TEST_CASE("load gives up on a frozen daemon in a time that does not grow with its clients") {
  const Daemon daemon;
  Process load("attnctl",
               {"load", "--clients=40", "--context=1", "--seconds=600", "--timeout=2", "-a", daemon.address()});
  REQUIRE(eventually([&] { return !load.err().empty(); }));
  daemon.signal(SIGSTOP);
  CHECK(load.wait().code == 3);
}

TEST_CASE("Ctrl-C stops load, which frees its pages") {
  const Scheduler s;
  Process load("attnctl", {"load", "--clients=2", "--context=100", "--seconds=600", "-a", shared_daemon().address()});
  REQUIRE(eventually([&] { return s.free_pages() < kFreePages; }));
  load.signal(SIGINT);
  CHECK(load.wait().code == 130);
  CHECK(s.free_pages() == kFreePages);
}

}  // namespace
}  // namespace attnd::testing
