// How steps are paced and timed, whatever carries them.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "attnd/bench/kernel/breakdown.h"
#include "attnd/bench/kernel/check.h"
#include "attnd/bench/kernel/workload.h"

namespace attnd::bench {

// A way to get steps to an engine. All of its calls throw on a refusal or a failure.
class Route {
 public:
  virtual ~Route() = default;

  // What a model does to make a step's inputs. It comes before each `send`, and a round trip's time leaves it out.
  virtual void prepare(Turn /*turn*/) {}
  virtual void send(Turn turn) = 0;
  // While held, steps that are sent do not start. Bursts need it.
  virtual void hold(bool /*held*/) {}
  // Waits for the oldest step in flight.
  virtual void receive() = 0;
  // Those of the step last received.
  virtual void read_results(Qkv<Bytes>& results) = 0;
  // Whether they are just the step's inputs.
  virtual bool echoes() const { return false; }
  // Of the step last received, if the engine keeps one.
  virtual std::optional<abi::Timeline> timeline() { return std::nullopt; }
};

enum class Pace : uint8_t {
  kOneAtATime,
  kBackwards,  // the same, through the layers in falling order
  kPipelined,
  kBursts,  // a round of the layers, then a rest: a GPU that multiplies for longer lowers its clock
};

// The most steps that a pace keeps in flight.
uint32_t depth_of(Pace pace, const Workload& workload);

struct Measurement {
  std::string mode;
  std::string failure;  // if not empty, there are no figures
  double p50_us = 0;
  // These four are of steps that are timed singly.
  std::optional<double> p99_us;
  std::optional<double> loop_us;       // the mean from one step's start to the next's
  std::optional<double> hit_rate;      // of looking ahead
  std::optional<Breakdown> breakdown;  // each stage's median
  size_t samples = 0;
  double error = 0;
  std::optional<uint64_t> daemon_peak_bytes;
};

// Times the steps of one workload, over one route after another.
class Timer {
 public:
  // Each measurement lasts `duration`, or longer if it takes that to get enough samples.
  // Steps that are timed singly have at least `gap` between them.
  Timer(const Workload& workload, std::chrono::nanoseconds duration, std::chrono::nanoseconds gap);

  // Checks a step's results, times the route, and checks the last step timed. Throws if a check fails.
  Measurement measure(Route& route, Pace pace);

 private:
  using Clock = std::chrono::steady_clock;

  void send(Route& route);
  void run_round(Route& route, uint32_t depth);
  bool enough(size_t samples, size_t least, Clock::time_point start) const;
  Measurement time_one_at_a_time(Route& route, bool backwards);
  Measurement time_pipelined(Route& route);
  Measurement time_bursts(Route& route);
  double check_last(Route& route);

  const Workload& workload_;
  const uint32_t layers_;
  const std::chrono::nanoseconds duration_;
  const std::chrono::nanoseconds gap_;
  Checker checker_;
  Qkv<Bytes> results_;
  uint64_t sent_ = 0;  // every run ends with a whole round, so that the checks keep to one layer's reference
};

}  // namespace attnd::bench
