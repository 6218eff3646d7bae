// What the commands that send steps have in common.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "attnd/client/attnctl/commands.h"
#include "attnd/client/client.h"

namespace attnd::attnctl {

// A session under a name of its own, closed when this goes. Its lease cleans up after a process that was killed.
class TemporarySession {
 public:
  explicit TemporarySession(const Daemon& daemon);
  TemporarySession(const TemporarySession&) = delete;
  TemporarySession& operator=(const TemporarySession&) = delete;
  ~TemporarySession();

  const v1::DescribeResponse& description() const { return session_.daemon(); }
  const v1::Cache& cache() const { return description().cache(); }
  const client::Layers& layers() const { return session_.layers(); }
  const client::Session& session() const { return session_; }

  // An empty step, with scales if the cache needs them.
  client::Step new_step(uint32_t layer, float k_scale = 1, float v_scale = 1) const;
  // The most tokens, up to `wanted`, whose request and reply are within the limits in any dtype and layer.
  uint32_t tokens_a_step(uint32_t wanted, uint32_t q_heads) const;
  // `group` for each of the layer's K/V heads, or as many as the limit allows.
  uint32_t q_heads(const v1::LayerGroup& shape, uint32_t group) const;

 private:
  client::Session session_;
};

// Multiples of 1/8 from -2 to 2. Every dtype holds them exactly, FP8 included, so read-back must equal them.
std::vector<float> exact_values(size_t count, std::mt19937& random);

}  // namespace attnd::attnctl
