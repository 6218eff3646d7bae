// The daemon's command line and --model, read without starting one.
#include "attnd/server/flags.h"

#include <array>

#include "attnd/tests/daemon/process.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using Shape = std::array<uint32_t, 3>;  // layers, K/V heads, head dim

EngineConfig parsed(const Words& flags) {
  std::vector<const char*> argv = {"attnd"};
  for (const std::string& flag : flags) argv.push_back(flag.c_str());
  return server::parse_flags(static_cast<int>(argv.size()), argv.data()).value().engine;
}

Shape shape_of(const std::string& config, const Words& flags = {}) {
  const TempFolder folder;
  const CacheConfig cache = parsed(flags + Words{"--model", folder.write("config.json", config)}).cache;
  return {cache.layers, cache.kv_heads, cache.head_dim};
}

// The fields of a model with 30 layers of 9 heads of 64, and then `more`.
std::string llama(const std::string& more = "") {
  return R"({"num_hidden_layers": 30, "num_attention_heads": 9, "hidden_size": 576)" + more + "}";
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
                                              {"--backend", "1"}}) {
    CHECK_THROWS_WITH(parsed(flag), ContainsSubstring(flag[0]));
  }
}

TEST_CASE("--model reads each family's spelling") {
  CHECK(shape_of(llama()) == Shape{30, 9, 64});
  CHECK(shape_of(llama(R"(, "num_key_value_heads": 3, "head_dim": 128)")) == Shape{30, 3, 128});
  CHECK(shape_of(llama(R"(, "num_key_value_heads": null, "head_dim": null)")) == Shape{30, 9, 64});
  CHECK(shape_of("\xef\xbb\xbf" + llama() + "\r\n") == Shape{30, 9, 64});
  CHECK(shape_of(llama(R"(, "time_step_limit": [-Infinity, Infinity], "loss": NaN)")) == Shape{30, 9, 64});
  CHECK(shape_of(R"({"hidden_size": 8, "text_config": )" + llama() + "}") == Shape{30, 9, 64});
  CHECK(shape_of(R"({"n_layer": 12, "n_head": 12, "n_embd": 768})") == Shape{12, 12, 64});
  CHECK(shape_of(llama(R"(, "model_type": "gemma3_text")")) == Shape{30, 9, 256});
  CHECK(shape_of(llama(R"(, "multi_query": true, "num_kv_heads": 9)")) == Shape{30, 1, 64});
  CHECK(shape_of(llama(R"(, "multi_query": true, "new_decoder_architecture": true, "num_kv_heads": 3)")) ==
        Shape{30, 3, 64});
  CHECK(shape_of(llama(R"(, "multi_query_attention": true, "multi_query_group_num": 3, "kv_channels": 128)")) ==
        Shape{30, 3, 128});
  CHECK(shape_of(R"({"n_layers": 40, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}})") ==
        Shape{40, 8, 128});
  CHECK(shape_of(llama(R"(, "attn_config": {"attn_type": "multiquery_attention"})")) == Shape{30, 1, 64});
  CHECK(shape_of(llama(R"(, "attn_config": {"alibi": true}, "num_key_value_heads": 3)")) == Shape{30, 3, 64});
  CHECK(shape_of(llama(R"(, "per_layer_config": {"1": {"sliding_window": 8}})")) == Shape{30, 9, 64});
  CHECK(shape_of(llama(", \"deep\": " + std::string(500'000, '[') + std::string(500'000, ']'))) == Shape{30, 9, 64});
}

TEST_CASE("A nested config may leave out what is its family's default") {
  const auto nested = [](const std::string& fields) { return shape_of(R"({"text_config": {)" + fields + "}}"); };
  CHECK(nested(R"("model_type": "llama")") == Shape{32, 32, 128});
  CHECK(nested(R"("model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34)") == Shape{34, 4, 256});
  const std::string mistral = R"("model_type": "mistral", "num_hidden_layers": 40, "num_attention_heads": 32)";
  CHECK(nested(mistral + R"(, "hidden_size": 5120, "head_dim": 128)") == Shape{40, 8, 128});
  CHECK(nested(mistral + R"(, "num_key_value_heads": null)") == Shape{40, 32, 128});
}

TEST_CASE("--model takes a model's folder") {
  const TempFolder folder;
  folder.write("config.json", llama());
  CHECK(parsed({"--model", folder.path()}).cache.layers == 30);
}

TEST_CASE("Flags override --model, and supply what it lacks") {
  CHECK(shape_of(llama(), {"--layers", "2", "--head-dim", "32"}) == Shape{2, 9, 32});
  CHECK(shape_of(R"({"head_dim": 16})", {"--layers", "2", "--kv-heads", "4"}) == Shape{2, 4, 16});
  CHECK(shape_of(llama(R"(, "global_head_dim": 512)"), {"--head-dim", "256"}) == Shape{30, 9, 256});
}

TEST_CASE("A config that is broken, or cannot be served, is an error that names the cause") {
  for (const auto& [config, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "parse error"},
           {"[1]", "not a JSON object"},
           {"{}", "no num_hidden_layers: give --layers"},
           {R"({"n_layer": 24, "d_model": 768})", "no num_attention_heads"},
           {R"({"n_layer": 2, "n_head": 7, "n_embd": 100})", "not a multiple"},
           {llama(R"(, "head_dim": -64)"), "head_dim is -64"},
           {llama(R"(, "head_dim": NaN)"), "must be a positive whole number"},
           {std::string(16 << 20, ' ') + llama(), "16 MiB"},
           {llama(R"(, "head_dim": 64.5)"), "head_dim is 64.5"},
           {llama(R"(, "num_key_value_heads": [3, 1])"), "num_key_value_heads is array"},
           {llama(R"(, "kv_lora_rank": 512)"), "MLA"},
           {llama(R"(, "v_head_dim": 32)"), "v_head_dim is 32"},
           {llama(R"(, "global_head_dim": 512)"), "head_dim varies by layer"},
           {llama(R"(, "per_layer_config": {"05": {"head_dim": 512}})"), "head_dim varies by layer"},
           {llama(R"(, "num_key_value_heads_per_layer": [3, 1])"), "num_key_value_heads varies by layer"},
           {llama(R"(, "num_key_value_heads": null, "block_configs": [])"), "num_key_value_heads varies by layer"},
           {R"({"num_layers": 6, "num_heads": 8, "is_encoder_decoder": true})", "is_encoder_decoder"}}) {
    CHECK_THROWS_WITH(shape_of(config), ContainsSubstring("config.json") && ContainsSubstring(cause));
  }
  CHECK_THROWS_WITH(parsed({"--model", TempFolder().path("absent")}), ContainsSubstring("No such file"));
}

}  // namespace
}  // namespace attnd::testing
