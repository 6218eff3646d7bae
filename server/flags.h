#pragma once

#include <spdlog/common.h>

#include <chrono>
#include <optional>
#include <string>

#include "attnd/runtime/config.h"

namespace attnd::server {

struct LaneFlags {
  std::optional<std::string> path;
  uint32_t most = 16;
  uint64_t bytes = 32U << 20;
};

struct Flags {
  std::string listen = "127.0.0.1:50051";
  LaneFlags lanes;
  EngineConfig engine;
  std::chrono::milliseconds drain_timeout = std::chrono::seconds(5);
  spdlog::level::level_enum log_level = spdlog::level::info;
};

// Gives nothing if it has answered --help or --version. Throws std::runtime_error for a bad flag or --model file.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace attnd::server
