// The engine that a test case runs on.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "attnd/runtime/config.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {

// The engine's own default, or ATTND_TEST_PARK_AFTER in milliseconds. compute-sanitizer needs 0.
std::chrono::nanoseconds default_park_after();

// An EngineConfig made flat, with a small cache.
struct Setup {
  uint32_t layers = 1;
  uint32_t kv_heads = 2;
  uint32_t head_dim = 64;
  DType dtype = DType::kBF16;
  uint32_t page_size = 16;
  uint32_t pages = 16384 / page_size;
  uint32_t scheduler_pages = 0;
  bool batch_invariant = false;
  Limits limits;
  uint64_t first_command = 0;
  std::optional<std::chrono::nanoseconds> park_after = default_park_after();
  bool look_ahead = looks_ahead_by_default();
  std::optional<bool> packed;  // by default, if ATTND_TEST_PACK is "on" and the cache can be
};

// For the backend under test, with NaN in every page of the engine's and in scratch.
EngineConfig config_of(const Setup& setup);

std::string to_text(const Setup& setup);

}  // namespace attnd::testing
