// What the benchmark prints. Each text ends in a newline.
#pragma once

#include <span>
#include <string>

#include "attnd/bench/run.h"

namespace attnd::bench {

std::string listing(const Case& shape);

std::string table_heading(const Description& engine);
std::string table_rows(const Case& shape, std::span<const Measurement> measurements);

// It holds all that a peer needs to run the same shape.
std::string json_line(const Case& shape, std::span<const Measurement> measurements, const Settings& settings);

}  // namespace attnd::bench
