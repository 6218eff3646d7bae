// The daemon's command line, read without starting one.
#include "attnd/server/config/flags.h"

#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

EngineConfig parsed(const Words& flags) {
  std::vector<const char*> argv = {"attnd"};
  for (const std::string& flag : flags) argv.push_back(flag.c_str());
  return server::parse_flags(static_cast<int>(argv.size()), argv.data()).value().engine;
}

TEST_CASE("Sizes and times take units") {
  CHECK(parsed({"--cache-size", "40GiB"}).cache.bytes == uint64_t{40} << 30);
  CHECK(parsed({"--cache-size", "1.5 gib"}).cache.bytes == uint64_t{3} << 29);
  CHECK(parsed({"--cache-size=2MB"}).cache.bytes == 2'000'000);
  CHECK(parsed({"--cache-size", "4096"}).cache.bytes == 4096);
  CHECK(parsed({"--pages", "010"}).cache.pages == 10);
  CHECK(parsed({"--stall-timeout", "2.5s"}).stall_timeout == 2500ms);
  CHECK(parsed({}).park_after == 50ms);
  CHECK(parsed({"--park-after", "250us"}).park_after == 250us);
  CHECK(parsed({"--park-after", "0"}).park_after == 0ms);
  CHECK_FALSE(parsed({"--park-after", "never"}).park_after.has_value());
}

TEST_CASE("Each limit has its flag") {
  const EngineConfig config =
      parsed({"--max-rows=1", "--max-tokens=2", "--max-q-heads=3", "--max-context=4", "--max-sequences=5",
              "--max-names=6", "--max-table-entries=7", "--cpu-threads=8"});
  const Limits& l = config.limits;
  CHECK(std::vector<uint64_t>{l.rows, l.tokens, l.q_heads, l.context, l.sequences, l.names, l.table_entries,
                              config.cpu_threads} == std::vector<uint64_t>{1, 2, 3, 4, 5, 6, 7, 8});
}

TEST_CASE("Each limit on load has its flag") {
  const char* const words[] = {"attnd",
                               "--max-connections=1",
                               "--max-calls=2",
                               "--max-arriving-bytes=3",
                               "--max-queued-bytes=4MB",
                               "--peer-timeout=5s"};
  const server::LoadFlags load = server::parse_flags(std::size(words), words).value().load;
  CHECK(std::vector<uint64_t>{load.connections, load.calls, load.arriving_bytes, load.queued_bytes} ==
        std::vector<uint64_t>{1, 2, 3, 4'000'000});
  CHECK(load.peer_timeout == 5s);
}

TEST_CASE("The layers of --layer repeat up to --layers") {
  const LayerConfig local{.kv_heads = 4, .head_dim = 256, .window = 1024};
  const LayerConfig latent{.kv_heads = 1, .head_dim = 576, .v_dim = 512, .latent = true};
  const Words pattern = {"--kv-heads=4", "--layer", "head_dim=256,window=1024,count=2",
                         "--layer=kv_heads=1,head_dim=576,v_dim=512,latent"};
  CHECK(parsed(pattern).cache.by_layer == std::vector{local, local, latent});
  CHECK(parsed(pattern + Words{"--layers=7"}).cache.by_layer ==
        std::vector{local, local, latent, local, local, latent, local});
  CHECK_THROWS_WITH(parsed(pattern + Words{"--layers=2"}), ContainsSubstring("the 3 that --layer gives"));
}

TEST_CASE("A bad value is an error that names its flag") {
  for (const Words& flag : std::vector<Words>{{"--pages", "0"},
                                              {"--pages", "-1"},
                                              {"--pages", "1.5"},
                                              {"--pages", "4294967296"},
                                              {"--pages", ""},
                                              {"--pages"},
                                              {"--pages", "8", "--cache-size", "1GiB"},
                                              {"--cache-size", "0"},
                                              {"--cache-size", "40G"},
                                              {"--cache-size", "1e30GiB"},
                                              {"--cache-size", "nan"},
                                              {"--park-after", "50"},
                                              {"--park-after", "infs"},
                                              {"--lane-size", "\xca"},
                                              {"--peer-timeout", "999ms"},
                                              {"--max-calls", "16385"},
                                              {"--max-queued-bytes", "1048575"},
                                              {"--max-message-bytes", "2GiB"},
                                              {"--kv-dtype", "f32"},
                                              {"--layer", "heads=2"},
                                              {"--layer", "window"},
                                              {"--layer", "count=0"},
                                              {"--layer", "window=8", "--model", "config.json"},
                                              {"--host-cache-size", "1G"},
                                              {"--backend", "1"}}) {
    CHECK_THROWS_WITH(parsed(flag), ContainsSubstring(flag[0]));
  }
}

}  // namespace
}  // namespace attnd::testing
