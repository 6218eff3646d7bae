// attnd: starts an engine, serves it until a signal or a backend failure, and leaves within a bounded time.
#include <spdlog/spdlog.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <csignal>
#include <cstdlib>
#include <future>
#include <thread>

#include "attnd/proto/channel/start.h"
#include "attnd/server/base/quote.h"
#include "attnd/server/config/flags.h"
#include "attnd/server/host/cache_file.h"
#include "attnd/server/host/heap_trim.h"
#include "attnd/server/host/host_limits.h"
#include "attnd/server/lane/lanes.h"
#include "attnd/server/rpc/grpc_server.h"
#include "attnd/server/telemetry/logging.h"
#include "attnd/server/telemetry/metrics_server.h"

namespace attnd::server {
namespace {

using namespace std::chrono_literals;

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

// After a backend failure, the time for calls in progress to deliver their error.
constexpr auto kFailureGrace = 500ms;
// After calls are cancelled, the time for the backend to finish and stop.
constexpr auto kStopAllowance = 3s;

std::atomic<int> exit_code = EXIT_SUCCESS;

// Threads inherit the mask, so this comes before any starts: only `sigwait` may see these signals.
sigset_t block_stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // a closed log is no reason to lose the cache
  std::signal(SIGXFSZ, SIG_IGN);  // a save that is too large then fails as on a full disk
  return signals;
}

void stop_for_failure(const std::string& cause) {
  spdlog::error("the backend failed: {}", cause);
  exit_code = kExitFailure;
  kill(getpid(), SIGTERM);
}

// Ends the process if stopping in order takes longer, as it does behind a stuck kernel or a very long step.
void exit_within(std::chrono::milliseconds limit) {
  std::thread([limit] {
    std::this_thread::sleep_for(limit);
    spdlog::warn("the backend is still busy: leaving without it");
    std::_Exit(exit_code);
  }).detach();
}

// For a save or a restore that is making progress. systemd's timeouts then start again, with time for the last sync.
void ask_for_time() {
  static std::chrono::steady_clock::time_point next;
  if (const auto now = std::chrono::steady_clock::now(); now >= next) {
    next = now + 1s;
    sd_notify(/*unset_environment=*/0, "EXTEND_TIMEOUT_USEC=300000000");
  }
}

// False if the daemon was told to stop meanwhile.
bool restore(CacheFile& file, Engine& engine, const sigset_t& stop_signals) {
  struct Stopped {};
  const auto progress = [&] {
    if (const timespec at_once{}; sigtimedwait(&stop_signals, nullptr, &at_once) > 0) throw Stopped();
    ask_for_time();
  };
  try {
    file.restore(engine, progress);
    return true;
  } catch (const UnusableFile& error) {
    throw BadFlag(error.what());
  } catch (const Stopped&) {
    spdlog::info("stopping before the cache was restored, which leaves its file as it is");
    return false;
  }
}

void log_description(const Description& engine) {
  const CacheConfig& cache = engine.cache;
  spdlog::info("attnd {} on {} ({}): layers {}, K/V heads {}, head dim {}, {}{}, {} pages of {} tokens, {:.1f} MiB",
               engine.version, engine.backend, engine.device, cache.layers, cache.kv_heads, cache.head_dim,
               cache.packed ? "packed " : "", name_of(cache.dtype), cache.pages, cache.page_size,
               static_cast<double>(cache.bytes) / 0x1p20);
  for (const GroupInfo& group : engine.groups) {
    const auto [kv_heads, head_dim, v_dim, window, chunk, latent] = group.shape;
    if (engine.groups.size() == 1 && group.shape == LayerConfig{kv_heads, head_dim, head_dim}) break;
    spdlog::info("layers {}: K/V heads {}, head dim {}, {} {}{}{}", fmt::join(group.layers, ", "), kv_heads, head_dim,
                 latent ? "latent, with values of" : "values of", v_dim,
                 window != 0 ? fmt::format(", a window of {}", window) : "",
                 chunk != 0 ? fmt::format(", chunks of {}", chunk) : "");
  }
  if (cache.host_bytes > 0)
    spdlog::info("the host tier has {:.1f} MiB", static_cast<double>(cache.host_bytes) / 0x1p20);
}

void serve(Flags flags) {
  prepare_for_host_limits();
  const sigset_t stop_signals = block_stop_signals();
  channel::start_grpc();
  Listener listener(flags.listen, flags.access.socket_mode);
  const Access access(flags.access, listener);
  std::optional<Listener> lane_listener;
  if (flags.lanes.path) lane_listener.emplace("unix:" + *flags.lanes.path, flags.access.socket_mode);
  std::optional<Listener> metrics_listener;
  if (flags.metrics_listen) metrics_listener.emplace(*flags.metrics_listen);
  std::optional<CacheFile> cache_file;
  if (flags.cache_file) cache_file.emplace(*flags.cache_file);

  flags.engine.on_failure = stop_for_failure;
  flags.engine.on_expiry = [](const std::string& name, size_t sequences) {
    spdlog::warn("the lease of the name {} has expired, which releases its {} sequences", quote(name), sequences);
  };
  flags.engine.keeps_times = true;
  Engine engine(flags.engine);
  const Capacity capacity = capacity_for(flags);
  flags.lanes.most = capacity.lanes.value;
  log_description(engine.describe());
  for (const std::string& finding : flags.model_findings) spdlog::info("{}", finding);
  if (!flags.model_layers.empty()) {
    spdlog::info("the layers, from 0, stand for the model's layers {}", fmt::join(flags.model_layers, ", "));
  }
  if (cache_file && !restore(*cache_file, engine, stop_signals)) return;
  const std::jthread heap_trim = start_trimming_heap();
  Metrics metrics(engine);
  UploadLimit uploads(capacity.arriving_bytes.value);
  Calls calls(capacity, access, uploads, metrics);
  Admission admission(engine, metrics, capacity.queued_bytes.value, [&] { calls.cancel_unread(); });
  Health health(access);
  Transfers transfers(admission, flags.load.peer_timeout);
  Service service(admission, calls, transfers, health);
  listener.hold();  // a lane needs a handle from this one, so nothing can change the cache until it lets clients in
  GrpcServer server(listener, access, service, flags, capacity, uploads, metrics);
  std::optional<Lanes> lanes;
  if (lane_listener) lanes.emplace(*lane_listener, admission, flags.lanes);
  std::optional<MetricsServer> metrics_server;
  if (metrics_listener) metrics_server.emplace(*metrics_listener, metrics);
  if (exit_code == EXIT_SUCCESS) {
    if (cache_file) cache_file->retire();
    listener.let_in();
    spdlog::info("listening on {}", listener.address());
    sd_notify(/*unset_environment=*/0, "READY=1");
  }

  int signal = 0;
  sigwait(&stop_signals, &signal);
  const std::chrono::milliseconds grace = exit_code == EXIT_SUCCESS ? flags.drain_timeout : kFailureGrace;
  const bool saves = cache_file && exit_code == EXIT_SUCCESS;
  if (!saves) exit_within(grace + kStopAllowance);
  sd_notify(/*unset_environment=*/0, "STOPPING=1");
  admission.drain();
  health.stop_serving();
  server.stop_listening();
  spdlog::info("draining: calls in progress have {} ms to finish", grace.count());
  if (!saves) return server.finish_calls(grace);

  // No call changes the cache any more, so the save need not wait for them to end.
  const std::future<void> calls_end = std::async(std::launch::async, [&] { server.finish_calls(grace); });
  try {
    cache_file->save(engine, ask_for_time);
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    exit_code = kExitFailure;
  }
  exit_within(grace + kStopAllowance);
}

// The cause may quote a flag or a file, and must stay one line.
void report(const std::exception& error, const LogFlags& log) {
  std::string cause = cause_of(error);
  if (log.is_json) return spdlog::error("{}", cause);
  std::ranges::replace_if(
      cause, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  fmt::print(stderr, "attnd: {}\n", cause);
}

int run(int argc, const char* const* argv) {
  LogFlags log;
  try {
    if (std::optional<Flags> flags = parse_flags(argc, argv)) {
      start_logging(log = flags->log);
      serve(*std::move(flags));
    }
    return exit_code;
  } catch (const BadFlag& error) {
    report(error, log);
    return kExitUsage;
  } catch (const std::exception& error) {
    report(error, log);
    return kExitFailure;
  }
}

}  // namespace
}  // namespace attnd::server

int main(int argc, char** argv) { return attnd::server::run(argc, argv); }
