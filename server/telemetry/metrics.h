// What the daemon counts. The engine's own statistics and the gauges are read when they are asked for, so a step pays
// only for the histograms.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "attnd/runtime/engine.h"
#include "attnd/server/base/status.h"

namespace attnd::server {

// The ways in which the daemon gives up on a client without a refusal.
enum class Drop : uint8_t {
  kAbandonedCall,
  kUnreadReply,
  kConnectionOverLimit,
  kStuckConnection,
  kUploadOverLimit,
  kSlowTransfer
};

class Metrics : public prometheus::Collectable {
 public:
  explicit Metrics(const Engine& engine);

  // Before anything is collected. `read` must stay callable for as long as anything is.
  void add_gauge(std::string name, std::string help, std::function<double()> read);

  // These two also log.
  void count(const Refused& refused);
  void count(Drop drop);
  void observe(std::chrono::steady_clock::time_point arrived, const Times& times);

  std::vector<prometheus::MetricFamily> Collect() const override;
  // As in ReadMetricsResponse.
  std::map<std::string, double> values() const;

 private:
  struct Gauge {
    std::string name;
    std::string help;
    std::function<double()> read;
  };

  const Engine& engine_;
  std::vector<Gauge> gauges_;
  prometheus::Registry registry_;
  std::vector<prometheus::Counter*> refusals_;  // by Reason
  std::vector<prometheus::Counter*> drops_;     // by Drop
  prometheus::Histogram& queue_seconds_;
  prometheus::Histogram& kernel_seconds_;
  prometheus::Histogram& total_seconds_;
  prometheus::Histogram& command_rows_;
};

}  // namespace attnd::server
