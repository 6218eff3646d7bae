// Runs one case in the chosen modes.
#pragma once

#include <chrono>
#include <vector>

#include "attnd/bench/timing.h"

namespace attnd::bench {

struct Settings {
  Description engine;  // from `probe`
  bool back_to_back = false;
  bool round_trip = false;
  bool grpc = false;
  bool echo = false;
  bool lane = false;
  std::chrono::nanoseconds duration = {};
};

// Starts the smallest engine and stops it again, to learn which backend and device a choice leads to.
Description probe(BackendChoice backend);

// Whatever goes wrong becomes the `failure` of the modes that it spoiled.
std::vector<Measurement> run_case(const Case& shape, const Settings& settings);

}  // namespace attnd::bench
