// How the daemon takes its address, and how it leaves.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <thread>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

TEST_CASE("An address is the first daemon's until it is killed, and a restart is noticed") {
  const TempFolder folder;
  const bool on_tcp = GENERATE(true, false);
  Daemon first({"--listen", on_tcp ? "127.0.0.1:0" : "unix:" + folder.path("socket")});
  Scheduler s(first);
  check_fails(try_to_start({"--listen", first.address(), "--backend", "auto"}), 1, "Address already in use");
  CHECK_NOTHROW(Scheduler(first).run({row(1, 0)}));

  first.signal(SIGKILL);
  first.wait();
  CHECK(outcome_of([&] { s.session.list(); }) == "outcome unknown");
  const Daemon second({"--listen", first.address()});
  CHECK(eventually([&] { return outcome_of([&] { s.session.list(); }) == "stale-handle"; }));
  CHECK_FALSE(s.client.open(s.name).resumed());
}

TEST_CASE("Another program's file or socket is left alone") {
  const TempFolder folder;
  const std::string file = folder.write("notes", "mine");
  check_fails(try_to_start({"--listen", "unix:" + file}), 1, "not a socket");
  CHECK(read_file(file) == "mine");

  const std::string lock = folder.write("yarn.lock", "mine");
  check_fails(try_to_start({"--listen", "unix:" + folder.path("yarn")}), 1, "in the way");
  CHECK(read_file(lock) == "mine");

  sockaddr_un address{.sun_family = AF_UNIX};
  folder.path("socket").copy(address.sun_path, sizeof address.sun_path - 1);
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  REQUIRE(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  REQUIRE(listen(listener, 1) == 0);
  check_fails(try_to_start({"--listen", "unix:" + folder.path("socket")}), 1, "Address already in use");
  check_fails(try_to_start({"--listen", "unix:" + folder.path("s%6Fcket")}), 1, "no %");
  close(listener);
}

TEST_CASE("A daemon that cannot start says why in one line") {
  const TempFolder folder;
  check_fails(try_to_start({"--no-such-flag"}), 2, "--no-such-flag");
  check_fails(try_to_start({"--pages", "two\nlines"}), 2, "--pages");
  check_fails(try_to_start({"--model", folder.write("config.json", "{\n\"n_layer\": \n")}), 2, "config.json");
  check_fails(try_to_start({"--head-dim", "6"}), 1, "head_dim is 6");
  check_fails(try_to_start({"--page-size", "24"}), 1, "page_size is 24");
  check_fails(try_to_start({"--scheduler-pages", "129"}), 1, "scheduler_pages is 129");
  check_fails(try_to_start({"--pages", "2000000000"}), 1, "memory");
  check_fails(try_to_start({"--listen", "50051"}), 1, "HOST:PORT");
  check_fails(try_to_start({"--listen", "127.0.0.1:65536"}), 1, "port");
  check_fails(try_to_start({"--listen", "unix:" + folder.path("absent/socket")}), 1, "No such file");
  check_fails(try_to_start({"--listen", "unix:" + folder.path(std::string(200, 'x'))}), 1, "107 bytes");
}

TEST_CASE("Without a GPU, cuda fails and auto says why it took the CPU") {
  const Words no_gpu = {"CUDA_VISIBLE_DEVICES="};
  check_fails(Process("attnd", daemon_flags() + Words{"--backend", "cuda"}, no_gpu).wait(), 1, "attnd: ");
  CHECK_THAT(Daemon({"--backend", "auto"}, no_gpu).err(), ContainsSubstring("chose the cpu backend: "));
}

TEST_CASE("A daemon that is given a GPU takes that one or none") {
  check_fails(try_to_start({"--gpu", "0", "--backend", "cpu"}), 1, "gpu is given, but the backend is cpu");
  check_fails(try_to_start({"--gpu", "99", "--backend", "auto"}), 1, "attnd: ");
}

TEST_CASE("--help and --version answer without starting") {
  const Finished help = Process("attnd", {"--help"}).wait();
  CHECK(help.code == 0);
  CHECK_THAT(help.out, ContainsSubstring("--cache-size") && !ContainsSubstring("--test-"));
  CHECK(Process("attnd", {"--version"}).wait().out ==
        "attnd " + client::Client(shared_daemon().address()).describe().version() + "\n");
}

TEST_CASE("A signal drains the daemon: accepted steps finish, new ones are refused, and idle streams do not hold it") {
  const TempFolder folder;
  Daemon daemon({"--listen", "unix:" + folder.path("socket"), "--drain-timeout", "2s"});
  Scheduler s(daemon);
  client::Stream idle = s.session.stream();
  Step first = s.make_step({row(2, 0)});
  idle.send(first);
  idle.receive();

  client::Stream stream = s.session.stream();
  std::vector<Step> steps;
  for (uint32_t i = 0; i <= 8; ++i) steps.push_back(s.make_step({row(1, 16 * i, 16)}));
  for (uint32_t i = 0; i < 8; ++i) stream.send(steps[i]);
  REQUIRE(eventually([&] { return s.length_of(1) == 16 * 8; }));

  daemon.signal(GENERATE(SIGTERM, SIGINT));
  REQUIRE(eventually([&] { return daemon.err().find("draining") != std::string::npos; }));
  stream.send(steps[8]);
  for (uint32_t i = 0; i < 8; ++i) s.check(steps[i], stream.receive());
  CHECK(outcome_of([&] { stream.receive(); }) == "draining");

  const Finished finished = daemon.wait();
  CHECK(finished.code == 0);
  CHECK_THAT(finished.err, !ContainsSubstring("still busy"));
  CHECK(std::filesystem::is_empty(folder.path()));
}

TEST_CASE("Behind a hung backend a stream submits its 64 steps, then every call fails and the daemon exits") {
  Daemon daemon({"--test-hang-after", "1", "--stall-timeout", "3s"});
  Scheduler s(daemon);
  s.run({row(1, 0)});
  const auto pipelined = [&](uint64_t sequence, uint32_t count) {
    client::Stream stream = s.session.stream();
    for (uint32_t position = 0; position < count; ++position) {
      Step step = s.make_step({row(sequence, position)});
      stream.send(step);
    }
    return stream;
  };
  client::Stream waiting = pipelined(2, 1);
  client::Stream full = pipelined(3, 70);
  Step step = s.make_step({row(1, 1)});
  auto unary = std::async(std::launch::async, [&] { return outcome_of([&] { s.send(step); }); });
  CHECK(eventually([&] { return s.length_of(3) >= 64; }));
  std::this_thread::sleep_for(100ms);
  CHECK(s.length_of(3) == 64);

  CHECK(unary.get() == "outcome unknown");
  CHECK(outcome_of([&] { waiting.receive(); }) == "outcome unknown");
  CHECK(outcome_of([&] { full.receive(); }) == "outcome unknown");
  const Finished finished = daemon.wait();
  CHECK(finished.code == 1);
  CHECK_THAT(finished.err, ContainsSubstring("the backend failed"));
}

TEST_CASE("A client's timeout ends its wait, and a step that never finishes does not hold up a signal") {
  Daemon daemon({"--test-hang-after", "0", "--stall-timeout", "10m", "--drain-timeout", "0"});
  Scheduler s(daemon);
  Step step = s.make_step({row(1, 0)});
  s.session = client::Client(daemon.address(), 500ms, {}, /*reconnect_timeout=*/{}).open(s.name);
  client::Stream stream = s.session.stream();
  stream.send(step);
  CHECK_THROWS_WITH(stream.receive(), ContainsSubstring("timeout"));
  daemon.signal(SIGTERM);
  CHECK(daemon.wait().code == 0);
}

}  // namespace
}  // namespace attnd::testing
