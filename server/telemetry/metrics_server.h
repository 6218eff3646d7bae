// Serves the metrics as Prometheus text over HTTP, one request a connection.
//
// prometheus-cpp's own exposer runs on CivetWeb, which Debian builds without IPv6.
#pragma once

#include <future>
#include <list>
#include <thread>

#include "attnd/server/host/listener.h"
#include "attnd/server/telemetry/metrics.h"

namespace attnd::server {

class MetricsServer {
 public:
  // Each has a thread and a descriptor. More wait until the oldest is over.
  static constexpr size_t kMostScrapes = 16;

  // Serves from now on.
  MetricsServer(Listener& listener, const Metrics& metrics);

 private:
  void start(lane::FileDescriptor socket);

  const Metrics& metrics_;
  std::list<std::future<void>> scrapes_;  // oldest first
  std::jthread acceptor_;
};

}  // namespace attnd::server
