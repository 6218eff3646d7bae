#include "attnd/client/attnctl/temporary_session.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <csignal>

namespace attnd::attnctl {
namespace {

constexpr std::chrono::seconds kLease(60);

std::atomic<int> caught_signal = 0;

std::string unique_name() {
  std::random_device random;
  return fmt::format("attnctl-{:08x}{:08x}", random(), random());
}

}  // namespace

void catch_interrupts() {
  struct sigaction action {};
  action.sa_handler = [](int number) { caught_signal = number; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

void throw_if_interrupted() {
  if (caught_signal != 0) throw Interrupted(caught_signal);
}

TemporarySession::TemporarySession(const Daemon& daemon) : session_(daemon.connect().open(unique_name(), kLease)) {}

TemporarySession::~TemporarySession() {
  // After one failure the rest are left to their leases, or each of load's clients would wait out the timeout in turn.
  static std::atomic<bool> unanswered = false;
  try {
    if (!unanswered) session_.close();
  } catch (const client::OutcomeUnknown&) {
    unanswered = true;
  } catch (const client::Refused&) {  // NOLINT(bugprone-empty-catch): the name is gone, or the daemon is going
  }
}

client::Step TemporarySession::new_step(uint32_t layer, float k_scale, float v_scale) const {
  client::Step step;
  step.set_layer(layer);
  if (cache().dtype() == v1::DTYPE_FP8_E4M3) {
    step.mutable_cache_scales()->set_k(k_scale);
    step.mutable_cache_scales()->set_v(v_scale);
  }
  return step;
}

uint32_t TemporarySession::tokens_a_step(uint32_t wanted, uint32_t q_heads) const {
  const v1::Limits& limits = description().limits();
  uint64_t token_bytes = 1;
  for (const v1::LayerGroup& shape : layers().groups())
    token_bytes =
        std::max(token_bytes, (q_heads + uint64_t{2} * shape.kv_heads()) * (shape.head_dim() + 1) * sizeof(float));
  const uint64_t fitting = limits.message_bytes() / 2 / token_bytes;  // the other half is ample for the other fields
  return std::clamp<uint64_t>(fitting, 1, std::min(wanted, limits.tokens()));
}

uint32_t TemporarySession::q_heads(const v1::LayerGroup& shape, uint32_t group) const {
  return shape.kv_heads() * std::min(group, description().limits().q_heads() / shape.kv_heads());
}

std::vector<float> exact_values(size_t count, std::mt19937& random) {
  std::uniform_int_distribution<int> eighths(-16, 16);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(eighths(random)) / 8;
  return values;
}

}  // namespace attnd::attnctl
