// The daemon's --model, read without starting one.
#include <array>

#include "attnd/server/config/flags.h"
#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using Shape = std::array<uint32_t, 3>;  // layers, K/V heads, head dim

server::Flags with_model(const std::string& path, const Words& more = {}) {
  std::vector<const char*> argv = {"attnd", "--model", path.c_str()};
  for (const std::string& flag : more) argv.push_back(flag.c_str());
  return server::parse_flags(static_cast<int>(argv.size()), argv.data()).value();
}

Shape shape_of(const std::string& config, const Words& flags = {}) {
  const TempFolder folder;
  const CacheConfig cache = with_model(folder.write("config.json", config), flags).engine.cache;
  return {cache.layers, cache.kv_heads, cache.head_dim};
}

// The fields of a model with 30 layers of 9 heads of 64, and then `more`.
std::string llama(const std::string& more = "") {
  return R"({"num_hidden_layers": 30, "num_attention_heads": 9, "hidden_size": 576)" + more + "}";
}

TEST_CASE("--model reads each family's spelling") {
  CHECK(shape_of(llama()) == Shape{30, 9, 64});
  CHECK(shape_of(llama(R"(, "num_key_value_heads": 3, "head_dim": 128)")) == Shape{30, 3, 128});
  CHECK(shape_of(llama(R"(, "num_key_value_heads": null, "head_dim": null)")) == Shape{30, 9, 64});
  CHECK(shape_of("\xef\xbb\xbf" + llama() + "\r\n") == Shape{30, 9, 64});
  CHECK(shape_of(llama(R"(, "time_step_limit": [-Infinity, Infinity], "loss": NaN)")) == Shape{30, 9, 64});
  CHECK(shape_of(R"({"hidden_size": 8, "text_config": )" + llama() + "}") == Shape{30, 9, 64});
  CHECK(shape_of(R"({"n_layer": 12, "n_head": 12, "n_embd": 768})") == Shape{12, 12, 64});
  CHECK(shape_of(llama(R"(, "num_attention_groups": 3)")) == Shape{30, 3, 64});
  CHECK(shape_of(R"({"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8})") == Shape{32, 8, 128});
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

TEST_CASE("A key that looks like a K/V head count is harmless if it agrees, or is about another part") {
  const std::string grouped = R"(, "num_key_value_heads": 3, )";
  for (const char* more : {R"("swa_num_key_value_heads": 3)", R"("num_query_groups": 3)", R"("use_gqa": true)",
                           R"("num_key_value_heads_per_layer": [3, 3])", R"("vision_kv_heads": 1)"}) {
    CHECK(shape_of(llama(grouped + more)) == Shape{30, 3, 64});
  }
}

TEST_CASE("What a config leaves out is its family's default") {
  CHECK(shape_of(llama(R"(, "model_type": "gemma3_text")")) == Shape{30, 4, 256});
  CHECK(shape_of(llama(R"(, "model_type": "qwen3", "n_kv_heads": 3)")) == Shape{30, 3, 128});
  CHECK(shape_of(llama(R"(, "model_type": "mistral")")) == Shape{30, 8, 64});
  CHECK(shape_of(llama(R"(, "model_type": "falcon")")) == Shape{30, 1, 64});
  CHECK(shape_of(llama(R"(, "model_type": "qwen2_vl")")) == Shape{30, 8, 64});
  CHECK(shape_of(R"({"model_type": "gemma3", "text_config": {"num_hidden_layers": 34}})") == Shape{34, 4, 256});
  CHECK(shape_of(R"({"model_type": "voxtral", "text_config": {"model_type": "llama"}})") == Shape{30, 8, 128});
}

TEST_CASE("Only the layers that have a K/V cache count") {
  using Layers = std::vector<uint32_t>;
  const auto layers_of = [](const std::string& more) {
    const TempFolder folder;
    const std::string config = R"({"n_layer": 6, "n_head": 8, "n_embd": 512, )" + more + "}";
    const server::Flags flags = with_model(folder.write("config.json", config));
    CHECK(flags.engine.cache.layers == (flags.model_layers.empty() ? 6 : flags.model_layers.size()));
    return flags.model_layers;
  };
  CHECK(layers_of(R"("layer_types": ["conv", "attention", "mamba", "linear_attention", "hybrid", "moe"])") ==
        Layers{1, 4});
  CHECK(layers_of(R"("full_attention_interval": 3)") == Layers{2, 5});
  CHECK(layers_of(R"("model_type": "qwen3_next")") == Layers{3});
  CHECK(layers_of(R"("full_attn_idxs": [0, 4])") == Layers{0, 4});
  CHECK(layers_of(R"("model_type": "bamba", "attn_layer_indices": [5, 2])") == Layers{2, 5});
  CHECK(layers_of(R"("attn_layer_period": 4, "attn_layer_offset": 0)") == Layers{0, 4});
  CHECK(layers_of(R"("model_type": "nemotron_h", "hybrid_override_pattern": "M*-E*M")") == Layers{1, 4});
  CHECK(layers_of(R"("block_types": ["recurrent", "attention"])") == Layers{1, 3, 5});
  CHECK(layers_of(R"("attn_type_list": [0, 0, 1, 0, 0, 1])") == Layers{2, 5});
  CHECK(layers_of(R"("num_kv_shared_layers": 4)") == Layers{0, 1});
  CHECK(layers_of(R"("model_type": "falcon_h1", "mamba_d_state": 16)").empty());
}

using Configs = std::vector<LayerConfig>;

// Of a model with 4 layers of 8 heads of 64.
Configs configs_of(const std::string& more, const Words& flags = {}) {
  const TempFolder folder;
  const std::string config = R"({"num_layers": 4, "n_head": 8, "n_embd": 512, )" + more + "}";
  return with_model(folder.write("config.json", config), flags).engine.cache.by_layer;
}

constexpr LayerConfig kPlain = {8, 64};
const std::string kAlternating =
    R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"], )";

TEST_CASE("Each layer has its own heads") {
  const LayerConfig wide = {8, 512};
  CHECK(configs_of(kAlternating + R"("global_head_dim": 512)") == Configs{kPlain, wide, kPlain, wide});
  const std::string fewer = kAlternating + R"("global_head_dim": 512, "num_global_key_value_heads": 2)";
  CHECK(configs_of(fewer) == Configs{kPlain, wide, kPlain, wide});
  CHECK(configs_of(fewer + R"(, "attention_k_eq_v": true)") == Configs{kPlain, {2, 512}, kPlain, {2, 512}});
  CHECK(configs_of(fewer + R"(, "num_kv_shared_layers": 2)") == Configs{kPlain, wide});
  CHECK(configs_of(fewer + R"(, "per_layer_config": {"03": {"head_dim": 512}})") ==
        Configs{kPlain, kPlain, kPlain, wide});
  CHECK(configs_of(fewer + R"(, "per_layer_config": {})").empty());
  CHECK(configs_of(kAlternating + R"("swa_num_key_value_heads": 4, "v_head_dim": 32)") ==
        Configs{{4, 64, 32}, {8, 64, 32}, {4, 64, 32}, {8, 64, 32}});
  CHECK(configs_of(R"("num_key_value_heads_per_layer": [8, 8, 2, 8])") == Configs{kPlain, kPlain, {2, 64}, kPlain});
  CHECK(configs_of(fewer, {"--kv-heads", "1"}) == Configs{{1, 64}, {1, 512}, {1, 64}, {1, 512}});
  CHECK_THROWS_WITH(configs_of(fewer, {"--layers", "2"}), ContainsSubstring("give --head-dim"));
}

TEST_CASE("A latent layer has one head, of the latent and the rotary key") {
  const LayerConfig latent = {.kv_heads = 1, .head_dim = 576, .v_dim = 512, .latent = true};
  CHECK(configs_of(R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128)") == Configs(4, latent));
  CHECK(configs_of(R"("model_type": "deepseek_v3")", {"--layers", "2"}) == Configs(2, latent));
  CHECK(configs_of(R"("model_type": "longcat_flash")") == Configs(8, latent));
  CHECK(configs_of(R"("model_type": "kimi_linear", "linear_attn_config": {"full_attn_layers": [2, 4]})") ==
        Configs(2, latent));
}

TEST_CASE("Sliding layers have their windows only with --free-windows") {
  const Words on = {"--free-windows", "on"};
  const LayerConfig sliding = {.kv_heads = 8, .head_dim = 64, .window = 9};
  const std::string window = R"("sliding_window": 9, "num_key_value_heads": 8, "head_dim": 64)";
  CHECK(configs_of(kAlternating + window).empty());
  CHECK(configs_of(kAlternating + window, on) == Configs{sliding, kPlain, sliding, kPlain});
  CHECK(configs_of(window + R"(, "model_type": "gemma2")", on) == Configs{sliding, kPlain, sliding, kPlain});
  CHECK(configs_of(window + R"(, "model_type": "gemma3_text", "sliding_window_pattern": 3)", on) ==
        Configs{sliding, sliding, kPlain, sliding});
  CHECK(configs_of(window + R"(, "model_type": "mistral")", on) == Configs(4, sliding));
  CHECK(configs_of(R"("model_type": "mistral", "sliding_window": null)", on).empty());
  CHECK(configs_of(window + R"(, "model_type": "qwen2", "use_sliding_window": false)", on).empty());
  CHECK_THROWS_WITH(configs_of(window, on), ContainsSubstring("cannot tell which of its layers slide"));
}

TEST_CASE("Chunked layers have their chunks, unless the scheduler has pages") {
  const LayerConfig chunked = {.kv_heads = 8, .head_dim = 64, .chunk = 8192};
  const std::string llama4 = R"("model_type": "llama4_text", "head_dim": 64, "no_rope_layers": )";
  CHECK(configs_of(llama4 + "[]") == Configs{chunked, chunked, chunked, kPlain});
  CHECK(configs_of(llama4 + "[1, 0, 1, 0]") == Configs{chunked, kPlain, chunked, kPlain});
  CHECK(configs_of(llama4 + R"([], "attention_chunk_size": null)").empty());
  CHECK(configs_of(llama4 + "[]", {"--scheduler-pages", "8"}).empty());
}

TEST_CASE("A model that no flag would make servable is not sent to one") {
  for (const char* config : {R"({"model_type": "mamba", "num_hidden_layers": 8, "hidden_size": 1024})",
                             R"({"n_layer": 24, "d_model": 768, "ssm_cfg": {}})", R"({"model_type": "deepseek_v32"})",
                             R"({"model_type": "t5"})", R"({"model_type": "vit"})"}) {
    CHECK_THROWS_WITH(shape_of(config), !ContainsSubstring("give --"));
  }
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
  CHECK(with_model(folder.path()).engine.cache.layers == 30);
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
           {llama(R"(, "kv_lora_rank": 512)"), "no qk_rope_head_dim"},
           {llama(R"(, "kv_lora_rank": 512, "index_topk": 2048)"), "sparse latent attention"},
           {llama(R"(, "v_head_dim": 128)"), "v_head_dim is 128"},
           {llama(R"(, "global_head_dim": 512, "sliding_window": 8)"), "head_dim varies by layer"},
           {llama(R"(, "local_head_dim": 512)"), "head_dim varies by layer"},
           {llama(R"(, "per_layer_config": {"05": {"head_dim": "wide"}})"), "per_layer_config.05.head_dim is"},
           {llama(R"(, "num_key_value_heads_per_layer": [3, 1])"), "num_key_value_heads varies by layer"},
           {llama(R"(, "num_key_value_heads": null, "block_configs": [])"), "num_key_value_heads varies by layer"},
           {llama(R"(, "swa_num_key_value_heads": 3, "sliding_window": 8)"), "cannot tell: give --kv-heads"},
           {llama(R"(, "num_query_groups": 3)"), R"("num_query_groups", which looks like a K/V head count)"},
           {llama(R"(, "num_key_value_heads": 3, "kv_head_count": 1)"), "kv_head_count"},
           {llama(R"(, "kv_group_size": 3)"), "kv_group_size"},
           {llama(R"(, "gqa_size": 3)"), "gqa_size"},
           {llama(R"(, "num_k_heads": 3)"), "num_k_heads"},
           {llama(R"(, "mamba_d_state": 16)"), "does not say which of its layers are recurrent: give --layers"},
           {llama(R"(, "model_type": "olmo_hybrid")"), "leaves out layer_types"},
           {llama(R"(, "layer_types": ["attention"])"), "has 30 layers, but lists the types of 1"},
           {llama(R"(, "layer_types": ["novel"])"), R"(layers of type "novel")"},
           {llama(R"(, "layer_types": [1])"), "must be a list of strings"},
           {llama(R"(, "attn_layer_indices": [])"), "none of its layers has attention"},
           {llama(R"(, "total_ut_steps": 4)"), "repeats layers"},
           {R"({"model_type": "llava"})", "no num_hidden_layers"},
           {R"({"num_layers": 6, "num_heads": 8, "is_encoder_decoder": true})", "is_encoder_decoder"}}) {
    CHECK_THROWS_WITH(shape_of(config), ContainsSubstring("config.json") && ContainsSubstring(cause));
  }
  CHECK_THROWS_WITH(with_model(TempFolder().path("absent")), ContainsSubstring("No such file"));
}

}  // namespace
}  // namespace attnd::testing
