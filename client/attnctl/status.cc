#include <fmt/format.h>

#include "attnd/client/attnctl/commands.h"
#include "attnd/client/client.h"

namespace attnd::attnctl {

std::string text_of(const v1::LayerGroup& shape) {
  std::string text = fmt::format("kv_heads={},head_dim={}", shape.kv_heads(), shape.head_dim());
  if (shape.v_dim() != shape.head_dim() || shape.latent()) text += fmt::format(",v_dim={}", shape.v_dim());
  if (shape.window() != 0) text += fmt::format(",window={}", shape.window());
  if (shape.chunk() != 0) text += fmt::format(",chunk={}", shape.chunk());
  return shape.latent() ? text + ",latent" : text;
}

Report status(const Daemon& daemon) {
  const v1::DescribeResponse description = daemon.connect().describe();
  const v1::Cache& cache = description.cache();
  const v1::Limits& limits = description.limits();
  return {{"version", description.version()},       {"backend", description.backend()},
          {"device", description.device()},         {"batch_invariant", description.batch_invariant()},
          {"cache.layers", cache.layers()},         {"cache.kv_heads", cache.kv_heads()},
          {"cache.head_dim", cache.head_dim()},     {"cache.dtype", client::name_of(cache.dtype())},
          {"cache.packed", description.packed()},   {"cache.page_size", cache.page_size()},
          {"cache.pages", cache.pages()},           {"cache.scheduler_pages", cache.scheduler_pages()},
          {"cache.free_pages", cache.free_pages()}, {"cache.bytes", description.cache_bytes()},
          {"limits.rows", limits.rows()},           {"limits.tokens", limits.tokens()},
          {"limits.q_heads", limits.q_heads()},     {"limits.context", limits.context()},
          {"limits.sequences", limits.sequences()}, {"limits.message_bytes", limits.message_bytes()}};
}

std::vector<Report> names(const Daemon& daemon) {
  std::vector<Report> reports;
  for (const v1::Name& name : daemon.connect().names()) {
    reports.push_back({{"sequences", name.sequences()},
                       {"pages", name.pages()},
                       {"lease_s", name.lease_seconds()},
                       {"name", name.name()}});
  }
  return reports;
}

}  // namespace attnd::attnctl
