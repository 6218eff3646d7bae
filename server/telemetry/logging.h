#pragma once

#include "attnd/server/config/flags.h"

namespace attnd::server {

// Points spdlog's default logger at stderr, and gRPC's log at its debug level.
void start_logging(const LogFlags& flags);

}  // namespace attnd::server
