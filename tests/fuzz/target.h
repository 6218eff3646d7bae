// A tiny cache behind an Admission, with limits that short inputs can reach.
#pragma once

#include "attnd/server/admission/admission.h"
#include "attnd/tests/fuzz/require.h"

namespace attnd::fuzz {

struct Target {
  static constexpr uint32_t kKvHeads = 2;
  static constexpr uint32_t kHeadDim = 4;

  // Its layers are alike, and it has pages for a scheduler.
  static Target& shared() {
    static Target target(
        {.layers = 2, .kv_heads = kKvHeads, .head_dim = kHeadDim, .page_size = 4, .pages = 40, .scheduler_pages = 8});
    return target;
  }

  // Its layers differ, and it has a host tier.
  static Target& mixed() {
    static Target target({.page_size = 4,
                          .pages = 16,
                          .by_layer = {{.kv_heads = kKvHeads, .head_dim = 8, .v_dim = 4, .window = 6},
                                       {.kv_heads = 1, .head_dim = 8, .v_dim = 4, .latent = true},
                                       {.kv_heads = kKvHeads, .head_dim = kHeadDim, .chunk = 8}},
                          .host_bytes = 64 << 10});
    return target;
  }

  explicit Target(const CacheConfig& cache)
      : engine(
            {.backend = BackendChoice::kCpu,
             .cache = cache,
             .limits = {.rows = 8, .tokens = 100, .q_heads = 8, .context = 200, .sequences = 8, .table_entries = 100},
             .keeps_times = true,
             .cpu_threads = 2}) {}

  void close(Handle handle) {
    require(engine.close(handle).ok(), "the name can be closed");
    require(engine.describe().free_pages == admission.description().free_pages, "every page comes back");
    require(engine.statistics().storage.host_used_bytes == 0, "all of the host tier comes back");
    require(engine.statistics().table_entries == 0, "every table entry comes back");
    require(metrics.values().at("attnd_queued_bytes") == 0, "all of the budget comes back");
    engine.drop_prefixes();
  }

  Engine engine;
  server::Metrics metrics{engine};
  server::Admission admission{engine, metrics, 1 << 30, [] {}};
};

}  // namespace attnd::fuzz
