#include <fmt/format.h>

#include <algorithm>

#include "attnd/client/attnctl/commands.h"
#include "attnd/client/client.h"

namespace attnd::attnctl {
namespace {

double seconds_in(uint64_t milliseconds) { return static_cast<double>(milliseconds) / 1000; }

// Such as 0-4,6-10.
std::string runs_of(const v1::LayerGroup& group) {
  std::vector<std::string> runs;
  for (int first = 0, last = 0; first < group.layers_size(); first = ++last) {
    while (last + 1 < group.layers_size() && group.layers(last + 1) == group.layers(last) + 1) ++last;
    runs.push_back(first == last ? std::to_string(group.layers(first))
                                 : fmt::format("{}-{}", group.layers(first), group.layers(last)));
  }
  return fmt::format("{}", fmt::join(runs, ","));
}

void add_groups(Report& report, const v1::DescribeResponse& description) {
  for (int i = 0; const v1::LayerGroup& group : description.groups()) {
    const std::string key = fmt::format("groups.{}.", i++);
    report.insert(report.end(), {{key + "layers", runs_of(group)},
                                 {key + "shape", text_of(group)},
                                 {key + "page_bytes", group.page_bytes()},
                                 {key + "used_pages", group.used_pages()},
                                 {key + "free_pages", group.free_pages()}});
  }
}

void add_tiers(Report& report, std::map<std::string, double> metrics) {
  const auto level = [&](const std::string& name) { return static_cast<uint64_t>(metrics["attnd_" + name]); };
  report.insert(report.end(), {{"cache.used_bytes", level("pool_used_bytes")},
                               {"cache.cached_bytes", level("pool_cached_bytes")},
                               {"cache.published_pages", level("prefix_pages")},
                               {"host.bytes", level("host_bytes")},
                               {"host.used_bytes", level("host_used_bytes")},
                               {"host.cached_bytes", level("host_cached_bytes")}});
}

}  // namespace

std::optional<v1::Name> find_name(const client::Client& client, const std::string& name) {
  const std::vector<v1::Name> names = client.names();
  const auto found = std::ranges::find(names, name, [](const v1::Name& each) { return each.name(); });
  return found == names.end() ? std::nullopt : std::optional(*found);
}

v1::Name require_name(const client::Client& client, const std::string& name) {
  if (std::optional<v1::Name> found = find_name(client, name)) return *std::move(found);
  throw BadUsage(fmt::format("{} has no such name; attnctl names lists them", client.address()));
}

std::string text_of(const v1::LayerGroup& shape) {
  std::string text = fmt::format("kv_heads={},head_dim={}", shape.kv_heads(), shape.head_dim());
  if (shape.v_dim() != shape.head_dim() || shape.latent()) text += fmt::format(",v_dim={}", shape.v_dim());
  if (shape.window() != 0) text += fmt::format(",window={}", shape.window());
  if (shape.chunk() != 0) text += fmt::format(",chunk={}", shape.chunk());
  return shape.latent() ? text + ",latent" : text;
}

Report status(const Daemon& daemon) {
  const client::Client client = daemon.connect();
  const v1::DescribeResponse description = client.describe();
  const v1::Cache& cache = description.cache();
  const v1::Limits& limits = description.limits();
  Report report = {{"version", description.version()},       {"backend", description.backend()},
                   {"device", description.device()},         {"batch_invariant", description.batch_invariant()},
                   {"cache.layers", cache.layers()},         {"cache.kv_heads", cache.kv_heads()},
                   {"cache.head_dim", cache.head_dim()},     {"cache.dtype", client::name_of(cache.dtype())},
                   {"cache.packed", description.packed()},   {"cache.page_size", cache.page_size()},
                   {"cache.pages", cache.pages()},           {"cache.scheduler_pages", cache.scheduler_pages()},
                   {"cache.free_pages", cache.free_pages()}, {"cache.bytes", description.cache_bytes()}};
  add_tiers(report, client.metrics());
  add_groups(report, description);
  report.insert(report.end(), {{"limits.rows", limits.rows()},
                               {"limits.tokens", limits.tokens()},
                               {"limits.q_heads", limits.q_heads()},
                               {"limits.context", limits.context()},
                               {"limits.sequences", limits.sequences()},
                               {"limits.message_bytes", limits.message_bytes()}});
  return report;
}

std::vector<Report> names(const Daemon& daemon) {
  std::vector<Report> reports;
  for (const v1::Name& name : daemon.connect().names()) {
    reports.push_back({{"sequences", name.sequences()},
                       {"pages", name.pages()},
                       {"lease_s", name.lease_seconds()},
                       {"idle_s", seconds_in(name.idle_milliseconds())},
                       {"name", name.name()}});
  }
  return reports;
}

std::vector<Report> sequences(const Daemon& daemon, const std::string& name) {
  const client::Client client = daemon.connect();
  require_name(client, name);
  std::vector<Report> reports;
  for (const v1::Sequence& sequence : client.sequences_of(name)) {
    reports.push_back({{"tokens", sequence.lengths().empty() ? 0 : std::ranges::max(sequence.lengths())},
                       {"pages", sequence.pages()},
                       {"place", sequence.lengths().empty() ? "scheduler"
                                 : sequence.swapped()       ? "host"
                                                            : "pool"},
                       {"idle_s", seconds_in(sequence.idle_milliseconds())},
                       {"id", sequence.id()}});
  }
  return reports;
}

}  // namespace attnd::attnctl
