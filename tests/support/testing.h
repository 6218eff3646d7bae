// What every test file includes: Catch2, in version 2.13 or 3, and the backend under test.
#pragma once

#include <string>

#if ATTND_CATCH_VERSION >= 3
#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#else
#include <catch2/catch.hpp>
#endif

// Ends the test case, and says that it was skipped.
#ifdef SKIP
#define ATTND_SKIP(reason) SKIP(reason)
#else
#define ATTND_SKIP(reason)                                                                      \
  do {                                                                                          \
    WARN("SKIPPED \"" << Catch::getResultCapture().getCurrentTestName() << "\": " << (reason)); \
    return;                                                                                     \
  } while (false)
#endif

namespace attnd::testing {

#if ATTND_CATCH_VERSION >= 3
using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
#else
using Catch::Detail::Approx;
inline auto ContainsSubstring(const std::string& text) { return Catch::Matchers::Contains(text); }  // NOLINT
#endif

// "cpu" or "cuda": the environment's ATTND_BACKEND, or "cpu" without one.
std::string backend_name();

inline bool on_gpu() { return backend_name() == "cuda"; }

// Unless the environment's ATTND_TEST_LOOK_AHEAD is "off".
bool looks_ahead_by_default();

}  // namespace attnd::testing
