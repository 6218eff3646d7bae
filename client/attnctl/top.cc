#include <thread>
#include <utility>

#include "attnd/client/attnctl/commands.h"

namespace attnd::attnctl {
namespace {

using Clock = std::chrono::steady_clock;
using Values = std::map<std::string, double>;

Report summarise(Values before, Values now, double seconds) {
  if (now["attnd_commands_total"] < before["attnd_commands_total"]) before.clear();  // the daemon has restarted
  const auto level = [&](const std::string& name) { return static_cast<uint64_t>(now["attnd_" + name]); };
  const auto rise = [&](const std::string& name) { return now["attnd_" + name] - before["attnd_" + name]; };
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  const auto mean = [&](const std::string& name) { return ratio(rise(name + "_sum"), rise(name + "_count")); };
  return {
      {"steps_s", rise("steps_total") / seconds},
      {"tokens_s", rise("tokens_total") / seconds},
      {"gb_s", rise("kv_read_bytes_total") / seconds / 1e9},
      {"queue_us", mean("step_queue_seconds") * 1e6},
      {"kernel_us", mean("step_kernel_seconds") * 1e6},
      {"rows", mean("command_rows")},
      {"ahead_pct", 100 * ratio(rise("look_ahead_hits_total"), rise("look_ahead_tiles_total"))},
      {"pages_pct", 100 * ratio(now["attnd_pages_in_use"], now["attnd_pages"])},
      {"sequences", level("sequences")},
      {"waiting", level("waiting_steps")},
      {"refused", static_cast<uint64_t>(rise("refusals_total"))},
      {"cache_pct", 100 * ratio(now["attnd_pool_cached_bytes"], now["attnd_pool_bytes"])},
      {"host_pct", 100 * ratio(now["attnd_host_used_bytes"] + now["attnd_host_cached_bytes"], now["attnd_host_bytes"])},
      {"hit_pct", 100 * ratio(rise("prefix_adopted_tokens_total"), rise("prefix_sought_tokens_total"))},
      {"evicted", static_cast<uint64_t>(rise("prefix_spilled_pages_total") + rise("prefix_dropped_pages_total"))},
      {"out_gb_s", rise("swap_out_bytes_total") / seconds / 1e9},
      {"in_gb_s", rise("swap_in_bytes_total") / seconds / 1e9}};
}

}  // namespace

void top(const Daemon& daemon, const TopOptions& options, const std::function<void(const Report&)>& show) {
  const client::Client client = daemon.connect();
  Values before = client.metrics();
  Clock::time_point then = Clock::now();
  for (uint64_t shown = 0; options.count == 0 || shown < options.count; ++shown) {
    std::this_thread::sleep_for(std::chrono::duration<double>(options.interval));
    const Values now = client.metrics();
    const std::chrono::duration<double> elapsed = Clock::now() - then;
    then = Clock::now();
    show(summarise(std::exchange(before, now), now, elapsed.count()));
  }
}

}  // namespace attnd::attnctl
