#include "attnd/bench/run.h"

#include "attnd/bench/in_process.h"
#include "attnd/bench/over_daemon.h"

namespace attnd::bench {
namespace {

// A case's data and engines, each made when a mode first needs it.
class Run {
 public:
  Run(const Case& shape, const Settings& settings)
      : shape_(shape),
        settings_(settings),
        backend_(settings.engine.backend == "cuda" ? BackendChoice::kCuda : BackendChoice::kCpu) {}

  Measurement in_process(Memory memory, Pace pace) {
    if (!in_process_) in_process_.emplace(workload(), backend_);
    return timer_->measure(*in_process_->route(memory, depth_of(pace, workload())), pace);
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
      timer_.emplace(workload_.emplace(shape_, pages), settings_.duration);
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

}  // namespace

Description probe(BackendChoice backend) { return Engine({backend, {.pages = 1}}).describe(); }

std::vector<Measurement> run_case(const Case& shape, const Settings& settings) {
  Run run(shape, settings);
  std::vector<Measurement> measurements;
  const auto attempt = [&](const char* mode, auto measure) {
    try {
      measurements.push_back(measure());
    } catch (const std::exception& error) {
      measurements.push_back({.failure = error.what()});
    }
    measurements.back().mode = mode;
  };

  if (settings.back_to_back) {
    const Pace pace = shape.compute_bound ? Pace::kBursts : Pace::kPipelined;
    attempt("back-to-back", [&] { return run.in_process(Memory::kDevice, pace); });
  }
  if (settings.round_trip && !shape.compute_bound) {
    attempt("round-trip", [&] { return run.in_process(Memory::kMapped, Pace::kOneAtATime); });
  }
  if (settings.grpc && !shape.compute_bound) {
    attempt("grpc-call", [&] { return run.over_daemon(Way::kCall, Pace::kOneAtATime); });
    attempt("grpc-stream", [&] { return run.over_daemon(Way::kStream, Pace::kOneAtATime); });
    attempt("grpc-pipelined", [&] { return run.over_daemon(Way::kStream, Pace::kPipelined); });
  }
  if (settings.echo && !shape.compute_bound) {
    attempt("echo-call", [&] { return run.over_echo(Way::kCall, Pace::kOneAtATime); });
    attempt("echo-stream", [&] { return run.over_echo(Way::kStream, Pace::kOneAtATime); });
    attempt("echo-pipelined", [&] { return run.over_echo(Way::kStream, Pace::kPipelined); });
  }
  if (settings.lane && !shape.compute_bound) {
    attempt("lane", [&] { return run.over_daemon(Way::kLane, Pace::kOneAtATime); });
    attempt("lane-pipelined", [&] { return run.over_daemon(Way::kLane, Pace::kPipelined); });
  }
  return measurements;
}

}  // namespace attnd::bench
