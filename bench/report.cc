#include "attnd/bench/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace attnd::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kMebibyte = 1 << 20;
constexpr const char* kColumns = "{:<21} {:<15} {:>10} {:>10} {:>10} {:>14} {:>8}{}\n";

std::string rate(const Case& shape, double microseconds) {
  return shape.compute_bound ? fmt::format("{:.1f} TFLOP/s", static_cast<double>(shape.flops()) / microseconds / 1e6)
                             : fmt::format("{:.1f} GB/s", static_cast<double>(shape.kv_bytes()) / microseconds / 1e3);
}

std::string time_cell(std::optional<double> microseconds) {
  return microseconds ? fmt::format("{:.1f}", *microseconds) : "";
}

std::string notes(const Measurement& measurement) {
  std::string text;
  if (measurement.hit_rate) text += fmt::format("  hits {:.0f}%", 100 * *measurement.hit_rate);
  for (size_t stage = 0; measurement.breakdown && stage < kStages.size(); ++stage) {
    text += fmt::format("  {} {:.1f}", kStages[stage], (*measurement.breakdown)[stage]);
  }
  if (const auto& peak = measurement.daemon_peak_bytes)
    text += fmt::format("  daemon's peak memory {} MiB", *peak >> 20);
  return text;
}

Json to_json(const Measurement& measurement) {
  if (!measurement.failure.empty()) return {{"failure", measurement.failure}};
  Json json = {{"p50_us", measurement.p50_us}, {"samples", measurement.samples}, {"error", measurement.error}};
  if (measurement.p99_us) json["p99_us"] = *measurement.p99_us;
  if (measurement.loop_us) json["loop_us"] = *measurement.loop_us;
  if (measurement.hit_rate) json["hit_rate"] = *measurement.hit_rate;
  for (size_t stage = 0; measurement.breakdown && stage < kStages.size(); ++stage) {
    json["breakdown_us"][kStages[stage]] = (*measurement.breakdown)[stage];
  }
  if (measurement.daemon_peak_bytes) json["daemon_peak_bytes"] = *measurement.daemon_peak_bytes;
  return json;
}

}  // namespace

std::string listing(const Case& shape) {
  return fmt::format("{:<21} {:>3} rows {:>6} tokens {:>7.1f} MiB  {}\n", shape.name, shape.rows.size(), shape.tokens(),
                     static_cast<double>(shape.kv_bytes()) / kMebibyte, fmt::join(shape.groups, " "));
}

std::string table_heading(const Description& engine) {
  return fmt::format("attnd {}, {} backend, {}\n", engine.version, engine.backend, engine.device) +
         fmt::format(kColumns, "case", "mode", "p50 us", "p99 us", "loop us", "rate", "error", "");
}

std::string table_rows(const Case& shape, std::span<const Measurement> measurements) {
  std::string text;
  for (const Measurement& measurement : measurements) {
    if (!measurement.failure.empty()) {
      text += fmt::format("{:<21} {:<15} FAILED: {}\n", shape.name, measurement.mode, measurement.failure);
      continue;
    }
    text += fmt::format(kColumns, shape.name, measurement.mode, time_cell(measurement.p50_us),
                        time_cell(measurement.p99_us), time_cell(measurement.loop_us), rate(shape, measurement.p50_us),
                        fmt::format("{:.1e}", measurement.error), notes(measurement));
  }
  return text;
}

std::string json_line(const Case& shape, std::span<const Measurement> measurements, const Settings& settings) {
  const Description& engine = settings.engine;
  Json rows = Json::array();
  for (const RowShape& row : shape.rows) rows.push_back({row.context, row.tokens});
  Json modes = Json::object();
  for (const Measurement& measurement : measurements) modes[measurement.mode] = to_json(measurement);
  const Json line = {{"case", shape.name},
                     {"groups", shape.groups},
                     {"modes", modes},
                     {"gap_us", settings.gap / std::chrono::microseconds(1)},
                     {"version", engine.version},
                     {"backend", engine.backend},
                     {"device", engine.device},
                     {"q_heads", shape.q_heads},
                     {"kv_heads", shape.kv_heads},
                     {"head_dim", shape.head_dim},
                     {"dtype", name_of(shape.dtype)},
                     {"cache_dtype", name_of(shape.cache_dtype())},
                     {"page_size", shape.page_size},
                     {"window", shape.window},
                     {"shared", shape.shared},
                     {"batch_invariant", shape.batch_invariant},
                     {"compute_bound", shape.compute_bound},
                     {"layers", shape.layers()},
                     {"kv_bytes", shape.kv_bytes()},
                     {"flops", shape.flops()},
                     {"rows", rows}};
  return line.dump() + "\n";
}

}  // namespace attnd::bench
