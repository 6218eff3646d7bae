#include "attnd/bench/run.h"

#include "attnd/bench/daemon/over_daemon.h"
#include "attnd/bench/kernel/in_process.h"

namespace attnd::bench {
namespace {

// A case's data and engines, each made when a mode first needs it.
class Run {
 public:
  Run(const Case& shape, const Settings& settings)
      : shape_(shape),
        settings_(settings),
        backend_(settings.engine.backend == "cuda" ? BackendChoice::kCuda : BackendChoice::kCpu) {}

  Measurement back_to_back() {
    return in_process(Memory::kDevice, shape_.compute_bound ? Pace::kBursts : Pace::kPipelined, false);
  }

  Measurement in_process(Memory memory, Pace pace, bool looks_ahead) {
    if (!in_process_) in_process_.emplace(workload(), backend_, settings_.breakdown);
    Engine& engine = in_process_->engine();
    engine.set_look_ahead(looks_ahead);
    const Statistics before = engine.statistics();
    Measurement measurement = timer_->measure(*in_process_->route(memory, depth_of(pace, workload())), pace);
    const Statistics after = engine.statistics();
    if (const uint64_t guessed = after.guessed_tiles - before.guessed_tiles; looks_ahead && guessed != 0) {
      measurement.hit_rate = static_cast<double>(after.used_tiles - before.used_tiles) / static_cast<double>(guessed);
    }
    return measurement;
  }

  Measurement over_daemon(Way way, Pace pace) {
    in_process_.reset();  // two engines would take turns on the GPU
    if (!over_daemon_) over_daemon_.emplace(workload(), settings_.engine.backend);
    Measurement measurement = timer_->measure(*over_daemon_->route(way), pace);
    measurement.daemon_peak_bytes = over_daemon_->daemon().peak_resident_bytes();
    return measurement;
  }

  Measurement over_echo(Way way, Pace pace) {
    OverDaemon echo(workload());
    return timer_->measure(*echo.route(way), pace);
  }

 private:
  const Workload& workload() {
    if (!workload_) {
      const uint32_t pages = shape_.fills_memory ? Engine({backend_, cache_layout(shape_)}).describe().cache.pages : 0;
      timer_.emplace(workload_.emplace(shape_, pages), settings_.duration, settings_.gap);
    }
    return *workload_;
  }

  const Case& shape_;
  const Settings& settings_;
  BackendChoice backend_;
  std::optional<Workload> workload_;
  std::optional<Timer> timer_;
  std::optional<InProcess> in_process_;
  std::optional<OverDaemon> over_daemon_;
};

struct Recipe {
  const char* mode;
  const char* name;
  Measurement (*measure)(Run&);
};

using enum Pace;
using enum Way;

// Those in process come first, so that each engine is loaded once.
constexpr auto kRecipes = std::to_array<Recipe>({
    {"back-to-back", "back-to-back", [](Run& run) { return run.back_to_back(); }},
    {"round-trip", "round-trip", [](Run& run) { return run.in_process(Memory::kMapped, kOneAtATime, false); }},
    {"looking-ahead", "looking-ahead", [](Run& run) { return run.in_process(Memory::kMapped, kOneAtATime, true); }},
    {"wrong-guess", "backwards", [](Run& run) { return run.in_process(Memory::kMapped, kBackwards, false); }},
    {"wrong-guess", "wrong-guess", [](Run& run) { return run.in_process(Memory::kMapped, kBackwards, true); }},
    {"grpc", "grpc-call", [](Run& run) { return run.over_daemon(kCall, kOneAtATime); }},
    {"grpc", "grpc-stream", [](Run& run) { return run.over_daemon(kStream, kOneAtATime); }},
    {"grpc", "grpc-pipelined", [](Run& run) { return run.over_daemon(kStream, kPipelined); }},
    {"echo", "echo-call", [](Run& run) { return run.over_echo(kCall, kOneAtATime); }},
    {"echo", "echo-stream", [](Run& run) { return run.over_echo(kStream, kOneAtATime); }},
    {"echo", "echo-pipelined", [](Run& run) { return run.over_echo(kStream, kPipelined); }},
    {"lane", "lane", [](Run& run) { return run.over_daemon(kLaneInPlace, kOneAtATime); }},
    {"lane", "lane-copied", [](Run& run) { return run.over_daemon(kLane, kOneAtATime); }},
    {"lane", "lane-pipelined", [](Run& run) { return run.over_daemon(kLane, kPipelined); }},
    {"session", "session-grpc", [](Run& run) { return run.over_daemon(kSession, kOneAtATime); }},
    {"session", "session-lane", [](Run& run) { return run.over_daemon(kSessionLane, kOneAtATime); }},
    {"clients", "clients", [](Run& run) { return run.over_daemon(kManyClients, kPipelined); }},
    {"clients", "echo-clients", [](Run& run) { return run.over_echo(kManyClients, kPipelined); }},
});

}  // namespace

std::vector<std::string> mode_names() {
  std::vector<std::string> names;
  for (const Recipe& recipe : kRecipes) {
    if (names.empty() || names.back() != recipe.mode) names.emplace_back(recipe.mode);
  }
  return names;
}

Description probe(BackendChoice backend) { return Engine({backend, {.pages = 1}}).describe(); }

std::vector<Measurement> run_case(const Case& shape, const Settings& settings) {
  Run run(shape, settings);
  std::vector<Measurement> measurements;
  for (const Recipe& recipe : std::span(kRecipes).first(shape.compute_bound ? 1 : kRecipes.size())) {
    if (std::ranges::count(settings.modes, recipe.mode) == 0) continue;
    try {
      measurements.push_back(recipe.measure(run));
    } catch (const std::exception& error) {
      measurements.push_back({.failure = error.what()});
    }
    measurements.back().mode = recipe.name;
  }
  return measurements;
}

}  // namespace attnd::bench
