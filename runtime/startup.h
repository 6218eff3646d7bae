// From an EngineConfig to a running backend: checks the settings, picks the backend and sizes the pool.
#pragma once

#include <memory>

#include "attnd/kernels/backend.h"
#include "attnd/runtime/config.h"

namespace attnd {

// Fills in `config.backend`, and the cache's `pages` and `bytes`. Throws EngineError.
std::unique_ptr<Backend> start_backend(EngineConfig& config);

abi::PoolLayout layout_of(const CacheConfig& cache);

}  // namespace attnd
