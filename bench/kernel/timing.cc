#include "attnd/bench/kernel/timing.h"

#include <algorithm>
#include <stdexcept>
#include <thread>

namespace attnd::bench {
namespace {

// Pipelined, this many steps are still queued when one completes, and a sample is the mean of as many.
constexpr uint32_t kQueued = 16;
// Shorter than the time after which an idle kernel parks.
constexpr std::chrono::milliseconds kRest(20);

// The first fifth of a run's samples are its warm-up. These counts leave at least 100 and 5.
constexpr size_t kLeastSingles = 125;
constexpr size_t kLeastMeans = 6;

// A round still ends with the last layer. Two layers have only one order, so then the last is repeated.
uint32_t layer_backwards(uint32_t step, uint32_t layers) { return layers == 2 ? 1 : (2 * layers - 2 - step) % layers; }

double microseconds(std::chrono::nanoseconds time) { return std::chrono::duration<double, std::micro>(time).count(); }

std::span<double> after_warm_up(std::vector<double>& samples) { return std::span(samples).subspan(samples.size() / 5); }

double percentile(std::span<double> samples, size_t percent) {
  std::ranges::sort(samples);
  return samples[(samples.size() * percent - 1) / 100];
}

Measurement summary(std::vector<double>& times) {
  return {.p50_us = percentile(after_warm_up(times), 50), .samples = after_warm_up(times).size()};
}

Breakdown medians(const std::vector<Breakdown>& steps) {
  Breakdown result;
  for (size_t stage = 0; stage < result.size(); ++stage) {
    std::vector<double> times(steps.size());
    std::ranges::transform(steps, times.begin(), [&](const Breakdown& step) { return step[stage]; });
    result[stage] = percentile(after_warm_up(times), 50);
  }
  return result;
}

}  // namespace

// More than a whole round in bursts, so that a step never finds its own results left in its buffers.
uint32_t depth_of(Pace pace, const Workload& workload) {
  return 1 + (pace == Pace::kPipelined ? kQueued : pace == Pace::kBursts ? workload.cache().layers : 0);
}

Timer::Timer(const Workload& workload, std::chrono::nanoseconds duration, std::chrono::nanoseconds gap)
    : workload_(workload), layers_(workload.cache().layers), duration_(duration), gap_(gap), checker_(workload) {}

Measurement Timer::measure(Route& route, Pace pace) {
  sent_ += (layers_ - sent_ % layers_) % layers_;  // a failure may have cut the last run short
  run_round(route, depth_of(pace, workload_));
  const double error_before = check_last(route);

  Measurement measurement = pace == Pace::kPipelined ? time_pipelined(route)
                            : pace == Pace::kBursts  ? time_bursts(route)
                                                     : time_one_at_a_time(route, pace == Pace::kBackwards);
  measurement.error = std::max(error_before, check_last(route));
  return measurement;
}

void Timer::send(Route& route) {
  const Turn turn = workload_.turn(sent_++);
  route.prepare(turn);
  route.send(turn);
}

void Timer::run_round(Route& route, uint32_t depth) {
  for (uint32_t queued = 0, received = 0; received < layers_; ++received) {
    for (; queued < std::min(layers_, received + depth); ++queued) send(route);
    route.receive();
  }
}

bool Timer::enough(size_t samples, size_t least, Clock::time_point start) const {
  return samples >= least && sent_ % layers_ == 0 && Clock::now() - start >= duration_;
}

Measurement Timer::time_one_at_a_time(Route& route, bool backwards) {
  std::vector<double> times;
  std::vector<Breakdown> breakdowns;
  const auto start = Clock::now();
  for (auto end = start; !enough(times.size(), kLeastSingles, start); ++sent_) {
    const uint32_t layer = sent_ % layers_;
    const Turn turn = workload_.turn(backwards ? sent_ - layer + layer_backwards(layer, layers_) : sent_);
    route.prepare(turn);
    while (Clock::now() < end + gap_) {
    }
    const auto before = Clock::now();
    route.send(turn);
    const auto sent = Clock::now();
    route.receive();
    end = Clock::now();
    times.push_back(microseconds(end - before));
    if (const auto timeline = route.timeline()) {
      breakdowns.push_back(break_down(microseconds(sent - before), times.back(), *timeline));
    }
  }
  const double loop_us = microseconds((Clock::now() - start) / times.size());
  Measurement measurement = summary(times);
  measurement.p99_us = percentile(after_warm_up(times), 99);
  measurement.loop_us = loop_us;
  if (!breakdowns.empty()) measurement.breakdown = medians(breakdowns);
  return measurement;
}

// The host may notice several completions at once, so the time between two of them says little: a sample spans many.
// Filling and draining the queue are left out.
Measurement Timer::time_pipelined(Route& route) {
  std::vector<double> times;
  for (uint32_t i = 0; i < kQueued; ++i) send(route);
  const auto start = Clock::now();
  auto mark = start;
  for (uint64_t steps = 1; !enough(times.size(), kLeastMeans, start); ++steps) {
    send(route);
    route.receive();
    if (steps % kQueued != 0) continue;
    const auto now = Clock::now();
    times.push_back(microseconds((now - mark) / kQueued));
    mark = now;
  }
  for (uint32_t i = 0; i < kQueued; ++i) route.receive();
  return summary(times);
}

// A burst is queued before it starts. Otherwise a host that is still submitting would see its first steps end late.
Measurement Timer::time_bursts(Route& route) {
  std::vector<double> times;
  for (const auto start = Clock::now(); !enough(times.size(), kLeastMeans, start);) {
    route.hold(true);
    for (uint32_t layer = 0; layer < layers_; ++layer) send(route);
    std::this_thread::sleep_for(kRest);
    const auto released = Clock::now();
    route.hold(false);
    for (uint32_t layer = 0; layer < layers_; ++layer) route.receive();
    times.push_back(microseconds((Clock::now() - released) / layers_));
  }
  return summary(times);
}

double Timer::check_last(Route& route) {
  route.read_results(results_);
  const Turn turn = workload_.turn(sent_ - 1);
  if (!route.echoes()) return checker_.check(turn, results_);
  if (results_ != workload_.inputs()[turn.input]) throw std::runtime_error("the echo is not what was sent");
  return 0;
}

}  // namespace attnd::bench
