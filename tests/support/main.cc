// The `main` of every test program: checks that the chosen backend can run, then runs Catch2.
#define CATCH_CONFIG_RUNNER
#include "attnd/tests/support/testing.h"

#if ATTND_CATCH_VERSION >= 3
#include <catch2/catch_session.hpp>
#endif

#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "attnd/kernels/backend.h"

std::string attnd::testing::backend_name() {
  const char* name = std::getenv("ATTND_BACKEND");
  return name != nullptr ? name : "cpu";
}

bool attnd::testing::looks_ahead_by_default() {
  const char* setting = std::getenv("ATTND_TEST_LOOK_AHEAD");
  return setting == nullptr || std::string(setting) != "off";
}

int main(int argc, char** argv) {
  const std::string backend = attnd::testing::backend_name();
  if (backend != "cpu" && backend != "cuda") {
    std::cerr << "ATTND_BACKEND is \"" << backend << "\", but must be cpu or cuda\n";
    return EXIT_FAILURE;
  }
  try {
    if (backend == "cuda") attnd::free_gpu_memory(0);
  } catch (const std::runtime_error& error) {
    std::cout << "SKIPPED every test on cuda: " << error.what() << '\n';
    return ATTND_SKIPPED;
  }
  std::cout << std::unitbuf;  // so that a log is whole up to a crash
  return Catch::Session().run(argc, argv);
}
