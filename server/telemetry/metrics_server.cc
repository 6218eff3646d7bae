#include "attnd/server/telemetry/metrics_server.h"

#include <poll.h>
#include <prometheus/text_serializer.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <array>

namespace attnd::server {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kScrapeTime = 2s;  // for the request and the reply together
constexpr size_t kMostHeaderBytes = 16 << 10;

bool becomes_ready(int socket, short event, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  pollfd watched{socket, event};
  return left > 0ms && poll(&watched, 1, static_cast<int>(left.count())) > 0;
}

std::string response(const char* status, const std::string& body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n"
      "Connection: close\r\n\r\n{}",
      status, body.size(), body);
}

std::string response_to(std::string_view request, const Metrics& metrics) {
  if (!request.starts_with("GET /metrics ") && !request.starts_with("GET /metrics?")) {
    return response("404 Not Found", "Only GET /metrics is served here.\n");
  }
  return response("200 OK", prometheus::TextSerializer().Serialize(metrics.Collect()));
}

void serve_scrape(int socket, const Metrics& metrics) {
  const auto deadline = Clock::now() + kScrapeTime;
  std::string request;
  while (request.find("\n\r\n") == std::string::npos && request.find("\n\n") == std::string::npos) {
    if (request.size() > kMostHeaderBytes || !becomes_ready(socket, POLLIN, deadline)) return;
    std::array<char, 4096> piece;
    const ssize_t size = recv(socket, piece.data(), piece.size(), MSG_DONTWAIT);
    if (size <= 0) return;
    request.append(piece.data(), size);
  }
  const std::string reply = response_to(request, metrics);
  for (std::string_view unsent = reply; !unsent.empty() && becomes_ready(socket, POLLOUT, deadline);) {
    const ssize_t size = send(socket, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size <= 0) return;
    unsent.remove_prefix(size);
  }
}

}  // namespace

MetricsServer::MetricsServer(Listener& listener, const Metrics& metrics)
    : metrics_(metrics), acceptor_(listener.accept_all(std::bind_front(&MetricsServer::start, this))) {
  spdlog::info("metrics are at http://{}/metrics", listener.address());
}

void MetricsServer::start(lane::FileDescriptor socket) {
  scrapes_.remove_if([](const auto& scrape) { return scrape.wait_for(0s) == std::future_status::ready; });
  if (scrapes_.size() == kMostScrapes) scrapes_.pop_front();  // which waits for it
  const auto serve = [this](lane::FileDescriptor owned) { serve_scrape(owned.get(), metrics_); };
  scrapes_.push_back(std::async(std::launch::async, serve, std::move(socket)));
}

}  // namespace attnd::server
