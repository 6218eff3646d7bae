// Schedulers do checked random work, give up on steps and reconnect, while other clients are killed in mid-step. In the
// second soak they publish, adopt, swap, save and restore, in a pool and a host tier that are both too small.
#include <csignal>
#include <fstream>
#include <future>
#include <iostream>
#include <list>
#include <numeric>
#include <thread>

#include "attnd/common/on_exit.h"
#include "attnd/tests/daemon/harness/chat.h"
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

// Its conversations begin with one of a few prompts, which all such workers share.
class ChatWorker {
 public:
  ChatWorker(const std::string& address, std::string own_name, std::string file, uint64_t seed)
      : name(std::move(own_name)), chat(address, name), file_(std::move(file)), random_(seed) {}

  void act() {
    const uint64_t id = random_.between(0, kSequences - 1);
    try {
      chat.texts.contains(id) ? go_on(id) : start(id);
    } catch (const client::Refused& refused) {
      if (refused.reason() != client::Reason::kNoPages) throw;
      ++refusals;
      if (random_.between(0, 1) == 0) chat.release(random_.between(0, kSequences - 1));
    }
    chat.check_lengths();
  }

  const std::string name;
  Chat chat;
  uint64_t refusals = 0;
  uint64_t restores = 0;

 private:
  void start(uint64_t id) {
    const Text prompt = extended({}, random_.between(1, kLongest / 2), random_.between(1, 12));
    chat.adopt(id, prompt);
    chat.write(id, extended(prompt, random_.between(1, 20), random_.bits()));
    chat.session.publish(id, keys_of(chat.texts[id]));
  }

  void go_on(uint64_t id) {
    const uint64_t other = random_.between(0, kSequences - 1);
    const uint32_t choice = random_.between(0, 39);
    if (choice < 8 || chat.texts[id].size() > kLongest) return chat.release(id);
    if (choice < 12) return chat.check_contents(id);
    if (choice < 18) {
      chat.session.swap_out({id});
    } else if (choice < 21) {
      chat.session.publish(id, keys_of(chat.texts[id]));
    } else if (choice < 24 && !chat.texts.contains(other)) {
      chat.session.fork(id, {other});
      chat.texts[other] = chat.texts[id];
    } else if (choice == 24) {
      random_.between(0, 7) == 0 ? chat.session.drop_prefixes() : chat.session.client().save(file_).bytes();
    } else if (choice < 28) {
      save_and_restore();
    } else {
      chat.write(id, extended(chat.texts[id], random_.between(0, 3) == 0 ? random_.between(2, 40) : 1, random_.bits()));
    }
  }

  // If others have taken the room meanwhile, none of the sequences comes back.
  void save_and_restore() {
    chat.session.save(file_);
    const std::map<uint64_t, Text> saved = chat.texts;
    for (const auto& [id, text] : saved) chat.release(id);
    chat.session.restore(file_);
    chat.texts = saved;
    ++restores;
  }

  const std::string file_;
  reference::Random random_;
};

TEST_CASE("The storage soak's victim", "[.]") {
  ChatWorker worker(setting("ATTND_ADDRESS", ""), "victim", setting("ATTND_FILE", ""),
                    std::stoi(setting("ATTND_SEED", "")));
  while (true) worker.act();
}

// Whatever file it leaves is whole, so it is refused only for lack of room, or because its sequences are there.
void kill_a_chat(const Daemon& daemon, const std::string& file, uint32_t seed) {
  const client::Client client(daemon.address());
  const client::Session before = client.open("victim");
  Process victim("attnd-daemon-tests", {"The storage soak's victim"},
                 {"ATTND_BACKEND=cpu", "ATTND_ADDRESS=" + daemon.address(), "ATTND_FILE=" + file,
                  "ATTND_SEED=" + std::to_string(seed)});
  REQUIRE(eventually([&] { return outcome_of([&] { before.list(); }) == "stale-handle"; }));
  std::this_thread::sleep_for(1us * reference::Random(seed).between(0, 400'000));
  victim.signal(SIGKILL);
  const Finished finished = victim.wait();
  INFO(finished.out);
  REQUIRE(finished.code == -SIGKILL);

  const client::Session session = client.open("victim");
  if (std::filesystem::exists(file)) {
    const std::string outcome = outcome_of([&] { session.restore(file); });
    REQUIRE_THAT("accepted no-pages sequence-exists", ContainsSubstring(outcome));
  }
  session.close();
}

// Releasing the sequences that are in the pool makes room for the rest.
void check_and_release(std::list<Chat>& chats) {
  for (const bool is_swapped : {false, true}) {
    for (Chat& chat : chats) {
      chat.check_lengths();
      for (const v1::Sequence& sequence : chat.session.list()) {
        if (sequence.swapped() != is_swapped) continue;
        chat.check_contents(sequence.id());
        chat.release(sequence.id());
      }
    }
  }
}

TEST_CASE("A soak of prefixes, swaps, saves and kills ends with no wrong answer, and every page free", "[soak]") {
  const std::chrono::seconds duration(std::stoi(setting("ATTND_SOAK_SECONDS", "5")));
  const TempFolder folder;
  const Words flags = chat_flags(48, "512KiB");
  const Daemon daemon(flags);
  std::list<ChatWorker> workers;
  for (const char* name : {"a", "b", "c", "d"})
    workers.emplace_back(daemon.address(), name, folder.path(name), workers.size());

  const client::Client client(daemon.address());
  const auto has_done_everything = [&] {
    const std::map<std::string, double> now = client.metrics();
    const std::array names = {"attnd_prefix_adopted_tokens_total", "attnd_prefix_spilled_pages_total",
                              "attnd_prefix_dropped_pages_total", "attnd_swap_in_bytes_total"};
    return std::ranges::all_of(names, [&](const char* name) { return now.at(name) > 0; });
  };
  uint32_t kills = 0;
  {
    std::list<std::future<void>> running;
    std::atomic<bool> is_over = false;
    const OnExit stop([&] { is_over = true; });
    for (ChatWorker& worker : workers) {
      running.push_back(std::async(std::launch::async, [&] {
        while (!is_over) worker.act();
      }));
    }
    for (const auto end = Clock::now() + duration; Clock::now() < end; ++kills)
      kill_a_chat(daemon, folder.path("victim"), 100 + kills);
    CHECK(eventually(has_done_everything));
    is_over = true;
    for (std::future<void>& each : running) REQUIRE_NOTHROW(each.get());
  }
  const auto total = [&](uint64_t ChatWorker::*count) {
    return std::transform_reduce(workers.begin(), workers.end(), uint64_t{0}, std::plus(), std::mem_fn(count));
  };
  CHECK(total(&ChatWorker::refusals) > 0);
  std::cout << "soak: " << client.metrics().at("attnd_steps_total") << " steps, " << total(&ChatWorker::refusals)
            << " refusals, " << total(&ChatWorker::restores) << " restores and " << kills << " kills\n";

  // All that is left is right, both here and in a daemon that starts from its file.
  client.save(folder.path("cache"));
  const Daemon successor(flags + Words{"--cache-file", folder.path("cache")});
  for (const Daemon* each : {&daemon, &successor}) {
    std::list<Chat> chats;
    for (const ChatWorker& worker : workers) chats.emplace_back(each->address(), worker.name).texts = worker.chat.texts;
    check_and_release(chats);
    const client::Client own(each->address());
    own.drop_prefixes();
    for (const char* name :
         {"attnd_pages_in_use", "attnd_sequences", "attnd_table_entries", "attnd_prefix_pages", "attnd_pool_used_bytes",
          "attnd_pool_cached_bytes", "attnd_host_used_bytes", "attnd_host_cached_bytes", "attnd_queued_bytes"}) {
      INFO(name);
      CHECK(eventually([&] { return own.metrics().at(name) == 0; }));
    }
  }
}

}  // namespace
}  // namespace attnd::testing
