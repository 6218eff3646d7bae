// What a daemon's description says of its layers.
#pragma once

#include <cstdint>
#include <vector>

#include "attnd/proto/attention.pb.h"

namespace attnd::client {

class Layers {
 public:
  explicit Layers(const v1::DescribeResponse& daemon);

  const std::vector<v1::LayerGroup>& groups() const { return groups_; }
  uint32_t size() const { return group_of_.size(); }
  // These two throw std::out_of_range for a layer that the daemon lacks.
  uint32_t group_of(uint32_t layer) const { return group_of_.at(layer); }
  const v1::LayerGroup& operator[](uint32_t layer) const { return groups_[group_of(layer)]; }

 private:
  std::vector<v1::LayerGroup> groups_;
  std::vector<uint32_t> group_of_;
};

inline bool frees_pages(const v1::LayerGroup& group) { return group.window() != 0 || group.chunk() != 0; }

// Of one token in one layer, in its keys and values together.
inline uint64_t token_elements(const v1::LayerGroup& group) {
  return uint64_t{group.kv_heads()} * (group.head_dim() + (group.latent() ? 0 : group.v_dim()));
}

}  // namespace attnd::client
