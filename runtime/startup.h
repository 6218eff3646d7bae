// From an EngineConfig to a running backend: checks the settings, picks the backend and sizes the pool.
#pragma once

#include <memory>

#include "attnd/kernels/backend.h"
#include "attnd/runtime/config.h"

namespace attnd {

// Fills in `config.backend`, and all of the cache's settings that follow from others. Throws EngineError.
std::unique_ptr<Backend> start_backend(EngineConfig& config);

}  // namespace attnd
