// How steps are paced and timed, whatever carries them.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "attnd/bench/check.h"
#include "attnd/bench/workload.h"

namespace attnd::bench {

// A way to get steps to an engine. All of its calls throw on a refusal or a failure.
class Route {
 public:
  virtual ~Route() = default;

  // What a model does to make a step's inputs. It comes before each `send`, and a round trip's time leaves it out.
  virtual void prepare(Turn /*turn*/) {}
  virtual void send(Turn turn) = 0;
  // Waits for the oldest step in flight.
  virtual void receive() = 0;
  // Those of the step last received.
  virtual void read_results(Qkv<Bytes>& results) = 0;
  // Whether they are just the step's inputs.
  virtual bool echoes() const { return false; }
};

enum class Pace : uint8_t {
  kOneAtATime,
  kPipelined,
  kBursts,  // a round of the layers, then a rest: a GPU that multiplies for longer lowers its clock
};

// The most steps that a pace keeps in flight.
uint32_t depth_of(Pace pace, const Workload& workload);

struct Measurement {
  std::string mode;
  std::string failure;  // if not empty, there are no figures
  double p50_us = 0;
  std::optional<double> p99_us;  // where steps are timed singly
  size_t samples = 0;
  double error = 0;
  std::optional<uint64_t> daemon_peak_bytes;
};

// Times the steps of one workload, over one route after another.
class Timer {
 public:
  // Each measurement lasts `duration`, or longer if it takes that to get enough samples.
  Timer(const Workload& workload, std::chrono::nanoseconds duration);

  // Checks a step's results, times the route, and checks the last step timed. Throws if a check fails.
  Measurement measure(Route& route, Pace pace);

 private:
  using Clock = std::chrono::steady_clock;

  void send(Route& route);
  Clock::duration run_round(Route& route, uint32_t depth);
  bool enough(size_t samples, size_t least, Clock::time_point start) const;
  std::vector<Clock::duration> time_one_at_a_time(Route& route);
  std::vector<Clock::duration> time_pipelined(Route& route);
  std::vector<Clock::duration> time_bursts(Route& route);
  double check_last(Route& route);

  const Workload& workload_;
  const uint32_t layers_;
  const std::chrono::nanoseconds duration_;
  Checker checker_;
  Qkv<Bytes> results_;
  uint64_t sent_ = 0;  // every run ends with a whole round, so that the checks keep to one layer's reference
};

}  // namespace attnd::bench
