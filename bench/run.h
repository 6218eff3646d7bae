// Runs one case in the chosen modes.
#pragma once

#include <chrono>
#include <vector>

#include "attnd/bench/kernel/timing.h"

namespace attnd::bench {

// What --mode takes. Each gives one measurement or several.
std::vector<std::string> mode_names();

struct Settings {
  Description engine;  // from `probe`
  std::vector<std::string> modes;
  std::chrono::nanoseconds duration = {};
  std::chrono::nanoseconds gap = {};
  bool breakdown = false;
};

// Starts the smallest engine and stops it again, to learn which backend and device a choice leads to.
Description probe(BackendChoice backend);

// Whatever goes wrong becomes the `failure` of the modes that it spoiled.
std::vector<Measurement> run_case(const Case& shape, const Settings& settings);

}  // namespace attnd::bench
