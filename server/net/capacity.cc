#include "attnd/server/net/capacity.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

#include "attnd/server/host/host_limits.h"
#include "attnd/server/telemetry/metrics_server.h"

namespace attnd::server {
namespace {

using cpu::Room;

// What the daemon needs to serve one client.
constexpr uint64_t kOwnFiles = 12;
constexpr uint64_t kOwnThreads = 12;
constexpr uint64_t kLeastBytes = 96 << 20;

constexpr uint64_t kCallThreads = 2;  // as a stream has
// At its own limit gRPC cancels any call, so uploads must never get there. Besides them, it counts these.
constexpr uint64_t kCallBytes = 1 << 20;        // the flow window
constexpr uint64_t kConnectionBytes = 2 << 20;  // buffers to read into

// Its timers, and a pool of one a core.
uint64_t threads_of_grpc() { return 4 + std::clamp(std::thread::hardware_concurrency(), 4U, 32U); }

void lower(Cap& cap, uint64_t most, const Room& room) {
  most = std::max<uint64_t>(most, 1);
  if (most < cap.value) cap = {most, "the most that " + room.limit + " allows"};
}

// Lanes get at most half.
void set_aside_lanes(Cap& lanes, uint64_t each, Room& room) {
  lower(lanes, room.left / 2 / each, room);
  room = take_from(room, lanes.value * each);
}

}  // namespace

Capacity capacity_for(const Flags& flags) {
  const LoadFlags& load = flags.load;
  const uint64_t two_requests = 2 * flags.engine.limits.message_bytes + kOversizeAllowance;
  const Capacity wanted = {.connections = {load.connections, "--max-connections"},
                           .calls = {load.calls, "--max-calls"},
                           .lanes = {flags.lanes.path ? flags.lanes.most : 0, "--max-lanes"},
                           .arriving_bytes = {std::max(load.arriving_bytes, two_requests), "--max-arriving-bytes"},
                           .queued_bytes = {load.queued_bytes, "--max-queued-bytes"}};
  Capacity capacity = wanted;
  const uint64_t scrapes = flags.metrics_listen ? MetricsServer::kMostScrapes + 2 : 0;  // and their listener's share

  Room files = take_from(cpu::file_room(), kOwnFiles + scrapes);
  set_aside_lanes(capacity.lanes, 1, files);
  lower(capacity.connections, files.left, files);

  // An eighth is for requests that are arriving, a quarter for those that are queued and a quarter for stacks. The rest
  // is for gRPC's buffers, and for a request that is larger than the whole queue.
  Room bytes = cpu::address_room();
  take_from(bytes, kLeastBytes);
  set_aside_lanes(capacity.lanes, flags.lanes.bytes, bytes);
  lower(capacity.arriving_bytes, bytes.left / 8, bytes);
  lower(capacity.queued_bytes, bytes.left / 4, bytes);

  // An eighth is for refusals and health.
  Room threads = take_from(cpu::thread_room(), kOwnThreads + threads_of_grpc() + scrapes);
  if (const uint64_t stacks = bytes.left / 4 / kSmallStackBytes; stacks < threads.left) threads = {stacks, bytes.limit};
  set_aside_lanes(capacity.lanes, 1, threads);
  lower(capacity.calls, (threads.left - threads.left / 8) / kCallThreads, threads);
  const uint64_t calls = capacity.calls.value;
  const uint64_t unused = threads.left - std::min(threads.left, calls * kCallThreads);
  capacity.spare_threads = std::clamp<uint64_t>(unused, 4, kSpareCalls + kIdleThreads);
  capacity.grpc_bytes =
      std::min(bytes.left / 2, 2 * capacity.arriving_bytes.value + (calls + kSpareCalls) * kCallBytes +
                                   capacity.connections.value * kConnectionBytes);

  for (const auto member : {&Capacity::connections, &Capacity::calls, &Capacity::lanes, &Capacity::arriving_bytes,
                            &Capacity::queued_bytes}) {
    const Cap &asked = wanted.*member, &given = capacity.*member;
    if (given.value < asked.value) spdlog::warn("{} is lowered to {}, {}", asked.cause, given.value, given.cause);
  }
  return capacity;
}

}  // namespace attnd::server
