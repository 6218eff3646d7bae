// attnd-bench: times named steps, in this process or through a daemon, and checks their results.

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "attnd/bench/report.h"
#include "attnd/bench/run.h"

namespace attnd::bench {
namespace {

enum ExitCode : uint8_t { kPassed = 0, kFailed = 1, kBadUsage = 2 };

struct Flags {
  std::vector<std::string> patterns;
  std::vector<std::string> modes = {"back-to-back", "round-trip", "looking-ahead"};
  std::string backend = "auto";
  uint32_t duration_ms = 30;
  uint32_t gap_us = 60;
  bool breakdown = false;
  bool json = false;
  bool list = false;
  bool fail_fast = false;
};

ExitCode run(Flags flags) {
  if (flags.list) {
    if (flags.patterns.empty()) flags.patterns = {".*"};
    for (const Case& shape : select_cases(flags.patterns)) std::cout << listing(shape);
    return kPassed;
  }

  const Settings settings = {.engine = probe(flags.backend == "cuda"  ? BackendChoice::kCuda
                                             : flags.backend == "cpu" ? BackendChoice::kCpu
                                                                      : BackendChoice::kAuto),
                             .modes = flags.modes,
                             .duration = std::chrono::milliseconds(flags.duration_ms),
                             .gap = std::chrono::microseconds(flags.gap_us),
                             .breakdown = flags.breakdown};
  if (flags.breakdown && settings.engine.backend != "cuda")
    throw std::invalid_argument("--breakdown needs the cuda backend");
  if (flags.patterns.empty()) flags.patterns = {settings.engine.backend == "cuda" ? "gpu" : "cpu"};
  const std::vector<Case> cases = select_cases(flags.patterns);

  if (!flags.json) std::cout << table_heading(settings.engine) << std::flush;
  ExitCode code = kPassed;
  for (const Case& shape : cases) {
    const std::vector<Measurement> results = run_case(shape, settings);
    std::cout << (flags.json ? json_line(shape, results, settings) : table_rows(shape, results)) << std::flush;
    if (std::ranges::all_of(results, &std::string::empty, &Measurement::failure)) continue;
    code = kFailed;
    if (flags.fail_fast) break;
  }
  return code;
}

int fail(const std::exception& error, ExitCode code) {
  std::cerr << "attnd-bench: " << error.what() << '\n';
  return code;
}

}  // namespace
}  // namespace attnd::bench

int main(int argc, char** argv) try {
  attnd::bench::Flags flags;
  CLI::App app("Times attnd's steps and checks their results. Exits with 1 if a case fails, and 2 on bad usage.");
  app.option_defaults()->always_capture_default();
  app.add_option("cases", flags.patterns,
                 "Names, groups or regular expressions. Default: group gpu or cpu, by backend");
  app.add_option("--mode", flags.modes, "One or more, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(attnd::bench::mode_names()));
  app.add_option("--backend", flags.backend)->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  app.add_option("--duration", flags.duration_ms, "The least time a measurement takes, in milliseconds")
      ->check(CLI::Range(0, 600'000));
  app.add_option("--gap", flags.gap_us, "The least time between steps that are timed singly, in microseconds")
      ->check(CLI::Range(0, 1'000'000));
  app.add_flag("--breakdown", flags.breakdown, "Split each round trip in process into its stages");
  app.add_flag("--json", flags.json, "Print a line of JSON a case");
  app.add_flag("--list", flags.list, "List the cases and their groups, and run nothing");
  app.add_flag("--fail-fast", flags.fail_fast, "Stop after the first case that fails");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }

  spdlog::set_default_logger(spdlog::stderr_logger_mt("attnd-bench"));
  spdlog::set_level(spdlog::level::warn);
  return attnd::bench::run(flags);
} catch (const CLI::ParseError& error) {
  return attnd::bench::fail(error, attnd::bench::kBadUsage);
} catch (const std::invalid_argument& error) {
  return attnd::bench::fail(error, attnd::bench::kBadUsage);
} catch (const std::exception& error) {
  return attnd::bench::fail(error, attnd::bench::kFailed);
}
