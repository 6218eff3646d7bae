// attnd-bookkeeping: what the daemon's metrics add to a step, which is four readings of the clock and four histograms.
#include <spdlog/fmt/fmt.h>

#include <cstdlib>
#include <random>

#include "attnd/server/telemetry/metrics.h"

int main() {
  using Clock = std::chrono::steady_clock;
  constexpr int kSteps = 2'000'000;
  const attnd::Engine engine({.backend = attnd::BackendChoice::kCpu, .cache = {.pages = 1}, .cpu_threads = 1});
  attnd::server::Metrics metrics(engine);
  std::minstd_rand random;

  const Clock::time_point start = Clock::now();
  for (int step = 0; step < kSteps; ++step) {
    const std::chrono::microseconds spread(1 << random() % 16);  // so that the buckets cannot be predicted
    const Clock::time_point arrived = Clock::now() - 2 * spread;
    metrics.observe(arrived, {Clock::now() - spread, Clock::now(), 1U << random() % 10});
  }
  const std::chrono::duration<double, std::nano> elapsed = Clock::now() - start;

  if (metrics.values().at("attnd_step_seconds_count") != kSteps) return EXIT_FAILURE;
  fmt::print("{:.0f} ns a step\n", elapsed.count() / kSteps);
}
