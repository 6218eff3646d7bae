#pragma once

#include <spdlog/common.h>
#include <sys/types.h>

#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "attnd/runtime/config.h"

namespace attnd::server {

struct LaneFlags {
  std::optional<std::string> path;
  uint32_t most = 16;
  uint64_t bytes = 32U << 20;
};

struct AccessFlags {
  std::optional<std::string> tls_cert;
  std::optional<std::string> tls_key;
  std::optional<std::string> tls_client_ca;
  std::optional<std::string> token_file;
  bool allow_unauthenticated = false;
  mode_t socket_mode = 0600;
};

// What all clients together may ask of the daemon at one time.
struct LoadFlags {
  uint32_t connections = 1024;
  uint32_t calls = 512;
  uint64_t arriving_bytes = 576U << 20;
  uint64_t queued_bytes = 512U << 20;
  std::chrono::milliseconds peer_timeout = std::chrono::seconds(20);
  bool adapts_window = false;
};

struct LogFlags {
  spdlog::level::level_enum level = spdlog::level::info;
  bool is_json = false;
};

struct Flags {
  std::string listen = "127.0.0.1:50051";
  std::optional<std::string> metrics_listen;
  std::optional<std::string> cache_file;
  LaneFlags lanes;
  AccessFlags access;
  LoadFlags load;
  EngineConfig engine;
  std::vector<uint32_t> model_layers;  // see ModelShape
  std::vector<std::string> model_findings;
  std::chrono::milliseconds drain_timeout = std::chrono::seconds(5);
  LogFlags log;
};

// A flag, or the file that it names, will not do. Starting again would not help.
struct BadFlag : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Gives nothing if it has answered --help or --version. Throws BadFlag.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace attnd::server
