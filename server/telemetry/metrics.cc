#include "attnd/server/telemetry/metrics.h"

#include <spdlog/spdlog.h>

namespace attnd::server {
namespace {

using prometheus::MetricType;

const std::vector<double> kSeconds = {5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3,
                                      1e-2, 2e-2, 5e-2, 0.1,  0.2,  0.5,  1,    2,    5,    10};
const std::vector<double> kRows = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024};

// By Drop. Those that a client can cause at any rate are not worth a warning each.
constexpr struct {
  const char* label;
  spdlog::level::level_enum level;
  const char* event;
} kDrops[] = {
    {"abandoned-call", spdlog::level::debug, "dropped work whose caller had gone"},
    {"unread-reply", spdlog::level::warn, "cancelled a call whose client does not read, since memory is short"},
    {"connection-over-limit", spdlog::level::debug, "closed a connection past --max-connections"},
    {"stuck-connection", spdlog::level::warn, "closed a connection that took no bytes for --peer-timeout"},
    {"upload-over-limit", spdlog::level::warn, "cancelled an upload past --max-arriving-bytes"},
    {"slow-transfer", spdlog::level::warn, "cancelled a save or a restore whose client did not keep up"}};

prometheus::Histogram& add_histogram(prometheus::Registry& registry, const char* name, const char* help,
                                     const std::vector<double>& bounds) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, bounds);
}

prometheus::MetricFamily reading(MetricType type, std::string name, std::string help, double value) {
  prometheus::ClientMetric metric;
  (type == MetricType::Counter ? metric.counter.value : metric.gauge.value) = value;
  return {std::move(name), std::move(help), type, {metric}};
}

}  // namespace

Metrics::Metrics(const Engine& engine)
    : engine_(engine),
      queue_seconds_(add_histogram(registry_, "attnd_step_queue_seconds",
                                   "From a step's arrival until the backend begins it.", kSeconds)),
      kernel_seconds_(add_histogram(registry_, "attnd_step_kernel_seconds",
                                    "From then until the host sees that it is done.", kSeconds)),
      total_seconds_(add_histogram(registry_, "attnd_step_seconds",
                                   "From a step's arrival until its reply is about to be sent.", kSeconds)),
      command_rows_(add_histogram(registry_, "attnd_command_rows", "Rows of the steps that ran as one.", kRows)) {
  auto& refusals = prometheus::BuildCounter().Name("attnd_refusals_total").Help("Refused calls.").Register(registry_);
  for (int reason = 0; reason <= static_cast<int>(Reason::kUnauthenticated); ++reason) {
    refusals_.push_back(&refusals.Add({{"reason", name_of(static_cast<Reason>(reason))}}));
  }
  auto& drops =
      prometheus::BuildCounter().Name("attnd_drops_total").Help("Calls and connections given up.").Register(registry_);
  for (const auto& drop : kDrops) drops_.push_back(&drops.Add({{"cause", drop.label}}));
}

void Metrics::add_gauge(std::string name, std::string help, std::function<double()> read) {
  gauges_.push_back({std::move(name), std::move(help), std::move(read)});
}

void Metrics::count(const Refused& refused) {
  spdlog::debug("refused a call as {}: {}", name_of(refused.reason), refused.what());
  refusals_[static_cast<int>(refused.reason)]->Increment();
}

void Metrics::count(Drop drop) {
  const auto index = static_cast<int>(drop);
  spdlog::log(kDrops[index].level, kDrops[index].event);
  drops_[index]->Increment();
}

void Metrics::observe(std::chrono::steady_clock::time_point arrived, const Times& times) {
  using Seconds = std::chrono::duration<double>;
  queue_seconds_.Observe(Seconds(times.begun - arrived).count());
  kernel_seconds_.Observe(Seconds(times.done - times.begun).count());
  total_seconds_.Observe(Seconds(std::chrono::steady_clock::now() - arrived).count());
  if (times.merged_rows > 0) command_rows_.Observe(times.merged_rows);
}

std::vector<prometheus::MetricFamily> Metrics::Collect() const {
  std::vector<prometheus::MetricFamily> families = registry_.Collect();
  const auto counter = [&](const char* name, const char* help, uint64_t value) {
    families.push_back(reading(MetricType::Counter, name, help, static_cast<double>(value)));
  };
  const auto gauge = [&](const std::string& name, const std::string& help, auto value) {
    families.push_back(reading(MetricType::Gauge, name, help, static_cast<double>(value)));
  };

  const Statistics now = engine_.statistics();
  counter("attnd_steps_total", "Accepted steps.", now.steps);
  counter("attnd_tokens_total", "Tokens of accepted steps, once for each layer.", now.tokens);
  counter("attnd_kv_read_bytes_total", "Bytes of K and V attended to. A shared prefix counts once.", now.kv_bytes_read);
  counter("attnd_commands_total", "Commands put in the ring.", now.commands);
  counter("attnd_parks_total", "Times that the kernel has left the GPU.", now.parks);
  counter("attnd_look_ahead_tiles_total", "Tiles fetched for a step that had not come yet.", now.guessed_tiles);
  counter("attnd_look_ahead_hits_total", "Those of them that the next step used.", now.used_tiles);
  counter("attnd_packed_vectors_total", "Keys and values appended to a packed cache.", now.packed_vectors);
  counter("attnd_wide_vectors_total", "Those of them that are no quicker to read than unpacked ones.",
          now.wide_vectors);
  gauge("attnd_ring_depth", "Commands in flight.", now.ring_depth);
  gauge("attnd_names", "Open names.", now.names);
  gauge("attnd_sequences", "Sequences of all names.", now.sequences);
  gauge("attnd_table_entries", "Entries in all page tables.", now.table_entries);

  const StorageStatistics& storage = now.storage;
  counter("attnd_prefix_sought_tokens_total", "Tokens that Adopt had keys for.", storage.sought_tokens);
  counter("attnd_prefix_adopted_tokens_total", "Those of them that it found.", storage.adopted_tokens);
  counter("attnd_prefix_spilled_pages_total", "Published pages evicted to the host tier.", storage.spilled_pages);
  counter("attnd_prefix_dropped_pages_total", "Published pages evicted altogether.", storage.dropped_pages);
  counter("attnd_swap_out_bytes_total", "Bytes copied to the host tier.", storage.bytes_to_host);
  counter("attnd_swap_in_bytes_total", "Bytes copied back from it.", storage.bytes_from_host);
  gauge("attnd_prefix_pages", "Published pages, in either tier.", storage.published_pages);

  const Description description = engine_.describe();
  gauge("attnd_pool_bytes", "The size of the pool.", description.cache.bytes);
  gauge("attnd_pool_used_bytes", "Of the pool, what sequences hold.", storage.used_bytes);
  gauge("attnd_pool_cached_bytes", "Of the pool, what only the prefix cache holds.", storage.cached_bytes);
  gauge("attnd_host_bytes", "The size of the host tier.", description.cache.host_bytes);
  gauge("attnd_host_used_bytes", "Of the host tier, what sequences hold.", storage.host_used_bytes);
  gauge("attnd_host_cached_bytes", "Of the host tier, what only the prefix cache holds.", storage.host_cached_bytes);
  const uint32_t pages = description.cache.pages - description.cache.scheduler_pages;
  gauge("attnd_pages", "Pages that the daemon allocates.", pages);
  gauge("attnd_pages_in_use", "Those of them that a sequence holds.", pages - description.free_pages);
  for (const Gauge& each : gauges_) gauge(each.name, each.help, each.read());
  return families;
}

std::map<std::string, double> Metrics::values() const {
  std::map<std::string, double> values;
  for (const prometheus::MetricFamily& family : Collect()) {
    for (const prometheus::ClientMetric& metric : family.metric) {
      if (family.type == MetricType::Histogram) {
        values[family.name + "_sum"] += metric.histogram.sample_sum;
        values[family.name + "_count"] += static_cast<double>(metric.histogram.sample_count);
      } else {
        values[family.name] += metric.counter.value + metric.gauge.value;
      }
    }
  }
  return values;
}

}  // namespace attnd::server
