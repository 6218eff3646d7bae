#include "attnd/bench/timing.h"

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

}  // namespace

// More than a whole round in bursts, so that a step never finds its own results left in its buffers.
uint32_t depth_of(Pace pace, const Workload& workload) {
  return pace == Pace::kOneAtATime ? 1 : 1 + (pace == Pace::kPipelined ? kQueued : workload.cache().layers);
}

Timer::Timer(const Workload& workload, std::chrono::nanoseconds duration)
    : workload_(workload), layers_(workload.cache().layers), duration_(duration), checker_(workload) {}

Measurement Timer::measure(Route& route, Pace pace) {
  sent_ += (layers_ - sent_ % layers_) % layers_;  // a failure may have cut the last run short
  run_round(route, depth_of(pace, workload_));
  const double error_before = check_last(route);

  std::vector<Clock::duration> times = pace == Pace::kOneAtATime  ? time_one_at_a_time(route)
                                       : pace == Pace::kPipelined ? time_pipelined(route)
                                                                  : time_bursts(route);
  times.erase(times.begin(), times.begin() + std::ssize(times) / 5);
  std::ranges::sort(times);
  const auto percentile = [&](size_t percent) {
    return std::chrono::duration<double, std::micro>(times[(times.size() * percent - 1) / 100]).count();
  };
  return {.p50_us = percentile(50),
          .p99_us = pace == Pace::kOneAtATime ? std::optional(percentile(99)) : std::nullopt,
          .samples = times.size(),
          .error = std::max(error_before, check_last(route))};
}

void Timer::send(Route& route) {
  const Turn turn = workload_.turn(sent_++);
  route.prepare(turn);
  route.send(turn);
}

// Returns the mean time from one step's end to the next's.
Timer::Clock::duration Timer::run_round(Route& route, uint32_t depth) {
  Clock::time_point first_end;
  for (uint32_t queued = 0, received = 0; received < layers_; ++received) {
    for (; queued < std::min(layers_, received + depth); ++queued) send(route);
    route.receive();
    if (received == 0) first_end = Clock::now();
  }
  return (Clock::now() - first_end) / (layers_ - 1);
}

bool Timer::enough(size_t samples, size_t least, Clock::time_point start) const {
  return samples >= least && sent_ % layers_ == 0 && Clock::now() - start >= duration_;
}

std::vector<Timer::Clock::duration> Timer::time_one_at_a_time(Route& route) {
  std::vector<Clock::duration> times;
  for (const auto start = Clock::now(); !enough(times.size(), kLeastSingles, start);) {
    const Turn turn = workload_.turn(sent_++);
    route.prepare(turn);
    const auto before = Clock::now();
    route.send(turn);
    route.receive();
    times.push_back(Clock::now() - before);
  }
  return times;
}

// The host may notice several completions at once, so the time between two of them says little: a sample spans many.
// Filling and draining the queue are left out.
std::vector<Timer::Clock::duration> Timer::time_pipelined(Route& route) {
  std::vector<Clock::duration> times;
  for (uint32_t i = 0; i < kQueued; ++i) send(route);
  const auto start = Clock::now();
  auto mark = start;
  for (uint64_t steps = 1; !enough(times.size(), kLeastMeans, start); ++steps) {
    send(route);
    route.receive();
    if (steps % kQueued != 0) continue;
    const auto now = Clock::now();
    times.push_back((now - mark) / kQueued);
    mark = now;
  }
  for (uint32_t i = 0; i < kQueued; ++i) route.receive();
  return times;
}

std::vector<Timer::Clock::duration> Timer::time_bursts(Route& route) {
  std::vector<Clock::duration> times;
  for (const auto start = Clock::now(); !enough(times.size(), kLeastMeans, start);) {
    std::this_thread::sleep_for(kRest);
    times.push_back(run_round(route, layers_));
  }
  return times;
}

double Timer::check_last(Route& route) {
  route.read_results(results_);
  const Turn turn = workload_.turn(sent_ - 1);
  if (!route.echoes()) return checker_.check(turn, results_);
  if (results_ != workload_.inputs()[turn.input]) throw std::runtime_error("the echo is not what was sent");
  return 0;
}

}  // namespace attnd::bench
