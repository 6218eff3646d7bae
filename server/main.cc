// attnd: starts an engine, serves it until a signal or a backend failure, and leaves within a bounded time.
#include <google/protobuf/stubs/logging.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "attnd/server/address.h"
#include "attnd/server/flags.h"
#include "attnd/server/lanes.h"
#include "attnd/server/service.h"

namespace attnd::server {
namespace {

using namespace std::chrono_literals;

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

// A request up to this much over the limit is still received, so that it gets the contract's refusal.
constexpr uint64_t kOversizeAllowance = 64U << 20;
// Idle gRPC threads to keep. With the default of 2, concurrent clients make it start a thread for most calls.
constexpr int kIdleThreads = 64;
// After a backend failure, the time for calls in progress to deliver their error.
constexpr auto kFailureGrace = 500ms;
// After calls are cancelled, the time for the backend to finish and stop.
constexpr auto kStopAllowance = 3s;

std::atomic<int> exit_code = EXIT_SUCCESS;

void start_logging(spdlog::level::level_enum level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("attnd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  spdlog::set_level(level);
  gpr_set_log_function([](gpr_log_func_args* line) { spdlog::debug("gRPC: {:?}", line->message); });
  google::protobuf::SetLogHandler(nullptr);  // it would log each request that does not parse
}

// Threads inherit the mask, so this comes before any starts: only `sigwait` may see these signals.
sigset_t block_stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // a closed log is no reason to lose the cache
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

std::unique_ptr<grpc::Server> listen(const Address& address, Service& service, const Description& engine) {
  grpc_init();  // never undone: gRPC's last shutdown joins a thread that may be polling for another 10 s
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address.text(), grpc::InsecureServerCredentials(), &port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(static_cast<int>(engine.limits.message_bytes + kOversizeAllowance));
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
  builder.RegisterService(&service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) throw std::runtime_error(fmt::format("cannot listen on {:?}: gRPC could not bind it", address.text()));
  server->GetHealthCheckService()->SetServingStatus(kServiceName, true);

  const CacheConfig& cache = engine.cache;
  spdlog::info("attnd {} on {} ({}): layers {}, K/V heads {}, head dim {}, {}, {} pages of {} tokens, {:.1f} MiB",
               engine.version, engine.backend, engine.device, cache.layers, cache.kv_heads, cache.head_dim,
               name_of(cache.dtype), cache.pages, cache.page_size, static_cast<double>(cache.bytes) / 0x1p20);
  spdlog::info("listening on {}", address.bound_to(port));
  return server;
}

void serve(Flags flags) {
  start_logging(flags.log_level);
  const Address address(flags.listen);
  std::optional<Address> lane_address;
  if (flags.lanes.path) lane_address.emplace("unix:" + *flags.lanes.path);
  const sigset_t stop_signals = block_stop_signals();
  flags.engine.on_failure = stop_for_failure;
  Engine engine(std::move(flags.engine));
  Service service(engine);
  std::optional<Lanes> lanes;
  if (flags.lanes.path) lanes.emplace(engine, flags.lanes);
  const std::unique_ptr<grpc::Server> server = listen(address, service, engine.describe());

  int signal = 0;
  sigwait(&stop_signals, &signal);
  const std::chrono::milliseconds grace = exit_code == EXIT_SUCCESS ? flags.drain_timeout : kFailureGrace;
  exit_within(grace + kStopAllowance);
  engine.drain();
  server->GetHealthCheckService()->Shutdown();
  spdlog::info("draining: calls in progress have {} ms to finish", grace.count());
  server->Shutdown(std::chrono::system_clock::now() + grace);
  if (const Statistics statistics = engine.statistics(); statistics.guessed_tiles != 0) {
    spdlog::info("looking ahead fetched {} tiles, of which {} were used", statistics.guessed_tiles,
                 statistics.used_tiles);
  }
}

// The cause may quote a flag or a file, and must stay one line.
void report(const std::exception& error) {
  std::string cause = error.what();
  std::ranges::replace_if(
      cause, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  fmt::print(stderr, "attnd: {}\n", cause);
}

int run(int argc, const char* const* argv) {
  int code_on_error = kExitUsage;
  try {
    std::optional<Flags> flags = parse_flags(argc, argv);
    code_on_error = kExitFailure;
    if (flags) serve(*std::move(flags));
    return exit_code;
  } catch (const std::exception& error) {
    report(error);
    return code_on_error;
  }
}

}  // namespace
}  // namespace attnd::server

int main(int argc, char** argv) { return attnd::server::run(argc, argv); }
