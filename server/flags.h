#pragma once

#include <spdlog/common.h>

#include <chrono>
#include <optional>
#include <string>

#include "attnd/runtime/config.h"

namespace attnd::server {

struct Flags {
  std::string listen = "127.0.0.1:50051";
  EngineConfig engine;
  std::chrono::milliseconds drain_timeout = std::chrono::seconds(5);
  spdlog::level::level_enum log_level = spdlog::level::info;
};

// Gives nothing if it has answered --help or --version. Throws std::runtime_error for a bad flag or --model file.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace attnd::server
