// What an operator sees: metrics, `attnctl top` and the log.
#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr double kTokenBytes = 2 * kKvHeads * kHeadDim * 2;

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string scrape(const Daemon& daemon) {
  const std::string log = daemon.err();
  const size_t start = log.find("http://") + 7;
  const lane::FileDescriptor socket = connect_to(log.substr(start, log.find("/metrics") - start));
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  REQUIRE(write(socket.get(), request.data(), request.size()) > 0);
  std::string page;
  std::array<char, 4096> piece;
  for (ssize_t size; (size = read(socket.get(), piece.data(), piece.size())) > 0;) page.append(piece.data(), size);
  return page;
}

TEST_CASE("A packed cache is named in the log, and its vectors are counted", "[metrics]") {
  const Daemon daemon({"--pack", "on"});
  Scheduler s(daemon);
  s.run({row(1, 0, 20)});
  CHECK_THAT(daemon.err(), ContainsSubstring("packed bf16"));
  CHECK(s.client.describe().packed());
  CHECK(s.client.describe().cache_bytes() == (2 << 20) / 128 * 132);
  CHECK(s.metric("packed_vectors_total") == 20 * 2 * kKvHeads);
}

TEST_CASE("Metrics count what was done, by call, stream and lane", "[metrics]") {
  const TempFolder folder;
  const Daemon daemon({"--metrics-listen", "127.0.0.1:0", "--lane", folder.path("lane")});
  const size_t lines_at_start = lines_of(scrape(daemon)).size();
  Scheduler s(daemon);
  s.run({row(1, 0, 20), row(2, 0, 3)});
  client::Stream stream = s.session.stream();
  Step step = s.make_step({row(1, 20)});
  stream.send(step);
  stream.finish();
  client::Lane lane = s.session.lane(folder.path("lane"));
  lane.send(step);
  CHECK(outcome_of([&] { lane.receive(); }) == "bad-position");
  CHECK(outcome_of([&] { s.run(step); }) == "bad-position");
  lane.send(step = s.make_step({row(1, 21)}));
  lane.receive();

  const std::map<std::string, double> expected = {{"steps_total", 3},
                                                  {"tokens_total", 25},
                                                  {"kv_read_bytes_total", (20 + 3 + 21 + 22) * kTokenBytes},
                                                  {"refusals_total", 2},
                                                  {"step_queue_seconds_count", 3},
                                                  {"step_kernel_seconds_count", 3},
                                                  {"step_seconds_count", 3},
                                                  {"command_rows_count", 3},
                                                  {"command_rows_sum", 4},
                                                  {"pages", kFreePages},
                                                  {"pages_in_use", 3},
                                                  {"table_entries", 3},
                                                  {"sequences", 2},
                                                  {"names", 1},
                                                  {"ring_depth", 0},
                                                  {"connections", 1}};
  for (const auto& [name, value] : expected) {
    INFO(name);
    CHECK(s.metric(name) == value);
  }
  CHECK(s.metric("step_queue_seconds_sum") > 0);
  CHECK(s.metric("step_kernel_seconds_sum") > 0);
  CHECK(s.metric("step_queue_seconds_sum") + s.metric("step_kernel_seconds_sum") <= s.metric("step_seconds_sum"));
  if (on_gpu()) CHECK(eventually([&] { return s.metric("parks_total") > 0; }));

  const std::string page = scrape(daemon);
  CHECK_THAT(page, ContainsSubstring("\nattnd_steps_total 3\n") &&
                       ContainsSubstring("\nattnd_refusals_total{reason=\"bad-position\"} 2\n") &&
                       ContainsSubstring("\nattnd_command_rows_bucket{le=\"1\"} 2\n"));
  CHECK(lines_of(page).size() == lines_at_start);
}

TEST_CASE("An address for metrics that cannot be had is an error", "[metrics]") {
  check_fails(try_to_start({"--metrics-listen", shared_daemon().address()}), 1, "Address already in use");
  check_fails(try_to_start({"--metrics-listen", "9090"}), 1, "HOST:PORT");
  check_fails(try_to_start({"--metrics-listen", "unix:metrics"}), 2, "HOST:PORT");
}

TEST_CASE("attnctl top shows the traffic of each interval", "[metrics]") {
  const Daemon daemon;
  Scheduler s(daemon);
  s.run({row(1, 0, 60 * kPageSize / 2)});
  s.run({row(2, 0, 60 * kPageSize / 2)});
  const Words top = {"top", "--interval=0.05", "--address", daemon.address()};
  const std::vector<std::string> table = lines_of(Process("attnctl", top + Words{"--count=3"}).wait().out);
  REQUIRE(table.size() == 4);
  CHECK_THAT(table[0], ContainsSubstring("steps_s") && ContainsSubstring("pages_pct"));
  CHECK(table[3].size() == table[0].size());
  const auto idle =
      nlohmann::json::parse(lines_of(Process("attnctl", top + Words{"--json", "--count=1"}).wait().out).at(0));
  CHECK(idle["steps_s"] == 0);
  CHECK(idle["pages_pct"] == 50);
  CHECK(idle["sequences"] == 2);

  Process watcher("attnctl", top + Words{"--json", "--count=10"});
  while (watcher.running()) s.run({rewinding(row(3, 0)), rewinding(row(4, 0))});
  const std::vector<std::string> lines = lines_of(watcher.wait().out);
  CHECK(std::ranges::any_of(lines, [](const std::string& line) {
    const auto busy = nlohmann::json::parse(line);
    return busy["steps_s"] > 0 && busy["rows"] == 2 && busy["tokens_s"] == Approx(2 * busy["steps_s"].get<double>());
  }));
}

TEST_CASE("A client's text stays text in the log", "[metrics]") {
  const std::string name = "x\"}\n{\"level\":\"error\"} {} %s \x1b[2J\\ \xc3\xa9";
  const bool is_json = GENERATE(false, true);
  Daemon daemon({"--log-level=debug", "--log-format", is_json ? "json" : "text"});
  client::Client(daemon.address()).open(name);
  daemon.signal(SIGTERM);
  int found = 0;
  for (std::string line : lines_of(daemon.wait().err)) {
    INFO(line);
    if (is_json) {
      const auto event = nlohmann::json::parse(line);
      CHECK(event.size() == 3);
      line = event["time"].get<std::string>() + event["level"].get<std::string>() + event["message"].get<std::string>();
    }
    CHECK(line.starts_with("20"));
    found += line.ends_with(R"(opened the name "x\"}\n{\"level\":\"error\"} {} %s \x1b[2J\\ é")");
  }
  CHECK(found == 1);

  const auto failure = nlohmann::json::parse(try_to_start({"--log-format=json", "--listen=\xff\n"}).err);
  CHECK(failure["level"] == "error");
}

}  // namespace
}  // namespace attnd::testing
