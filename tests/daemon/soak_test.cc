// Schedulers do checked random work, give up on steps and reconnect, while other clients are killed in mid-step.
#include <csignal>
#include <fstream>
#include <future>
#include <iostream>
#include <list>
#include <numeric>
#include <thread>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr uint32_t kSchedulers = 8;
constexpr uint32_t kSequences = 6;  // of each
constexpr uint32_t kLongest = 160;
constexpr uint32_t kPages = 1024;

// On a GPU, the soak closes lanes faster than the daemon unpins them, and new ones are then refused for a moment.
client::Lane open_lane(const client::Session& session, const std::string& path) {
  for (const Clock::time_point end = Clock::now() + 10s;; std::this_thread::sleep_for(10ms)) {
    try {
      return session.lane(path);
    } catch (const client::Refused& refused) {
      if (refused.reason() != client::Reason::kNoSlots || Clock::now() > end) throw;
    }
  }
}

// One name's life.
class Worker {
 public:
  Worker(const Daemon& daemon, std::string lane_path, reference::Random& random)
      : daemon_(daemon), lane_path_(std::move(lane_path)), random_(random), s_(daemon) {}

  void act() {
    const uint32_t id = random_.between(0, kSequences - 1);
    const uint32_t other = random_.between(0, kSequences - 1);
    const uint32_t choice = random_.between(0, 9);
    if (choice == 0) {
      s_.session.release({id});
      lengths_[id] = 0;
    } else if (choice == 1 && lengths_[id] > 0 && lengths_[other] == 0) {
      s_.fork(id, {other}, lengths_[other] = random_.between(1, lengths_[id]));
    } else {
      std::vector<Step> steps = next_steps();
      if (choice == 2) s_.session.stream().send(steps[0]), reconnect();
      if (choice == 3) open_lane(s_.session, lane_path_).send(steps[0]), reconnect();
      run(steps);
    }
  }

 private:
  // Each can be repeated.
  std::vector<Step> next_steps() {
    std::vector<v1::Row> rows;
    for (const uint32_t id : random_.permutation(kSequences)) {
      const bool rewinds = lengths_[id] > kLongest || random_.between(0, 7) == 0;
      const uint32_t position = rewinds ? random_.between(0, std::min(lengths_[id], kLongest)) : lengths_[id];
      rows.push_back(rewinding(row(id, position, random_.between(0, 3) == 0 ? random_.between(2, 40) : 1)));
      lengths_[id] = position + rows.back().tokens();
      if (random_.between(0, 1) == 0) break;
    }
    return {s_.make_step(rows, 0), s_.make_step(rows, 1)};
  }

  void reconnect() { s_.session = client::Client(daemon_.address()).open(s_.name); }

  void run(std::vector<Step>& steps) {
    const auto pipeline = [&](auto route) {
      for (Step& step : steps) route.send(step);
      for (const Step& step : steps) s_.check(step, route.receive());
    };
    const uint32_t route = random_.between(0, 4);
    if (route == 0) return pipeline(open_lane(s_.session, lane_path_));
    if (route < 3) return pipeline(s_.session.stream());
    for (const Step& step : steps) s_.run(step);
  }

  const Daemon& daemon_;
  const std::string lane_path_;
  reference::Random& random_;
  Scheduler s_;
  std::array<uint32_t, kSequences> lengths_ = {};
};

// Every value of a victim's token is its position.
v1::Tensor victims_tokens(const std::vector<uint32_t>& positions) {
  std::vector<float> values;
  for (const uint32_t position : positions) values.insert(values.end(), kKvHeads * kHeadDim, position);
  return client::encode(values, {static_cast<uint32_t>(positions.size()), kKvHeads, kHeadDim}, v1::DTYPE_F32);
}

TEST_CASE("The soak's victim", "[.]") {
  const client::Session session = client::Client(setting("ATTND_ADDRESS", "")).open(setting("ATTND_NAME", ""));
  const auto append_for_ever = [](auto route) {
    for (uint32_t position = 0;; position = (position + 1) % kLongest) {
      Step step;
      for (const uint64_t id : {1, 2}) client::add_row(step, id, position).set_rewind(true);
      *step.mutable_q() = *step.mutable_k() = *step.mutable_v() = victims_tokens({position, position});
      route.send(step);
      if (route.in_flight() > 20) route.receive();
    }
  };
  const std::string lane = setting("ATTND_LANE", "");
  lane.empty() ? append_for_ever(session.stream()) : append_for_ever(open_lane(session, lane));
}

// Its last step must have landed in both of its sequences, or in neither.
void kill_a_victim(const Daemon& daemon, const std::string& lane, std::chrono::microseconds life) {
  const client::Client client(daemon.address());
  const client::Session before = client.open("victim");
  Process victim("attnd-daemon-tests", {"The soak's victim"},
                 {"ATTND_BACKEND=cpu", "ATTND_ADDRESS=" + daemon.address(), "ATTND_NAME=victim", "ATTND_LANE=" + lane});
  REQUIRE(eventually([&] { return outcome_of([&] { before.list(); }) == "stale-handle"; }));
  std::this_thread::sleep_for(life);
  victim.signal(SIGKILL);
  REQUIRE(victim.wait().code == -SIGKILL);

  const client::Session session = client.open("victim");
  const std::vector<v1::Sequence> left = session.list();
  REQUIRE((left.empty() || (left.size() == 2 && left[0].lengths(0) == left[1].lengths(0))));
  for (const v1::Sequence& sequence : left) {
    v1::ReadCacheRequest read;
    read.set_sequence(sequence.id());
    read.set_tokens(sequence.lengths(0));
    std::vector<uint32_t> positions(read.tokens());
    std::iota(positions.begin(), positions.end(), 0);
    REQUIRE((session.read(read).v().data() == victims_tokens(positions).data()));
  }
  session.close();
}

double resident_mebibytes(const Process& process) {
  double pages = 0;
  std::ifstream("/proc/" + std::to_string(process.pid()) + "/statm") >> pages >> pages;
  return pages * getpagesize() / 0x1p20;
}

TEST_CASE("A soak ends with no wrong answer, and every page free", "[soak]") {
  const std::chrono::seconds duration(std::stoi(setting("ATTND_SOAK_SECONDS", "5")));
  const TempFolder folder;
  const std::string lane = folder.path("lane");
  Daemon daemon({"--lane", lane, "--lane-size=1MiB", "--max-lanes=64", "--drain-timeout=0", "--max-queued-bytes=4MiB",
                 "--pages", std::to_string(kSchedulerPages + kPages)});
  const Clock::time_point start = Clock::now();
  const auto work = [&](uint64_t seed) {
    for (reference::Random random(seed); Clock::now() < start + duration;) {
      Worker worker(daemon, lane, random);
      for (int i = 0; i < 50 && Clock::now() < start + duration; ++i) worker.act();
    }
  };
  std::list<std::future<void>> schedulers;
  for (uint64_t seed = 0; seed < kSchedulers; ++seed) schedulers.push_back(std::async(std::launch::async, work, seed));

  std::array<double, 3> peaks = {};  // in each third of the time
  uint32_t kills = 0;
  for (reference::Random random(kSchedulers); Clock::now() < start + duration; ++kills) {
    kill_a_victim(daemon, kills % 2 == 0 ? lane : "", 1us * random.between(0, 200'000));
    double& peak = peaks[std::min<size_t>(3 * (Clock::now() - start) / duration, 2)];
    peak = std::max(peak, resident_mebibytes(daemon));
  }
  for (std::future<void>& scheduler : schedulers) CHECK_NOTHROW(scheduler.get());

  const client::Client client(daemon.address());
  for (const char* name : {"attnd_pages_in_use", "attnd_sequences", "attnd_table_entries", "attnd_names",
                           "attnd_arriving_bytes", "attnd_queued_bytes", "attnd_waiting_steps", "attnd_ring_depth"}) {
    INFO(name);
    CHECK(eventually([&] { return client.metrics().at(name) == 0; }));
  }
  std::cout << "soak: " << client.metrics().at("attnd_steps_total") << " steps and " << kills
            << " kills; the daemon had " << peaks[0] << ", " << peaks[1] << " and " << peaks[2]
            << " MiB in the three thirds\n";
  if (duration >= 1min) CHECK(peaks[2] < 1.1 * peaks[1]);  // a shorter one is still warming up
  daemon.signal(SIGTERM);
  CHECK(daemon.wait().code == 0);
}

}  // namespace
}  // namespace attnd::testing
