#include "attnd/client/layers.h"

namespace attnd::client {

// A daemon need not list the group of layers that are all alike.
Layers::Layers(const v1::DescribeResponse& daemon)
    : groups_(daemon.groups().begin(), daemon.groups().end()), group_of_(daemon.cache().layers()) {
  if (groups_.empty()) {
    v1::LayerGroup& all = groups_.emplace_back();
    all.set_kv_heads(daemon.cache().kv_heads());
    all.set_head_dim(daemon.cache().head_dim());
    all.set_v_dim(daemon.cache().head_dim());
    all.set_free_pages(daemon.cache().free_pages());
    for (uint32_t layer = 0; layer < size(); ++layer) all.add_layers(layer);
  }
  for (uint32_t group = 0; group < groups_.size(); ++group) {
    for (const uint32_t layer : groups_[group].layers()) group_of_.at(layer) = group;
  }
}

}  // namespace attnd::client
