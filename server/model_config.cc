#include "attnd/server/model_config.h"

#include <spdlog/fmt/fmt.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

#include "attnd/server/quote.h"

namespace attnd::server {
namespace {

using nlohmann::json;
// One setting's names in different model families, the usual one first.
using Keys = std::initializer_list<const char*>;

constexpr Keys kLayers = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"};
constexpr Keys kHeads = {"num_attention_heads", "n_head", "n_heads"};
constexpr Keys kHiddenSize = {"hidden_size", "n_embd", "n_embed", "d_model"};
constexpr Keys kHeadDim = {"head_dim", "attention_head_dim", "kv_channels"};
constexpr Keys kKvHeads = {"num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads"};

json read_json(const std::string& path) {
  constexpr std::streamsize kMostBytes = 16 << 20;
  std::ifstream file(path);
  if (!file) throw std::runtime_error(std::strerror(errno));
  std::string text(kMostBytes, '\0');
  if (file.read(text.data(), kMostBytes)) throw std::runtime_error("it has 16 MiB or more, so it is no config.json");
  text.resize(file.gcount());
  // Python writes these, which are not JSON. They become a 0, which no setting read here accepts, in as many columns.
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at)) {
      text.replace(at, word.size(), fmt::format("{:<{}}", 0, word.size()));
    }
  }
  // Copying a value recurses, so what lies deeper than any setting is dropped.
  const auto is_shallow = [](int depth, json::parse_event_t /*event*/, json& /*value*/) { return depth < 8; };
  return json::parse(text, is_shallow, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

// Null counts as absent.
const json* find(const json& config, const char* key) {
  const auto value = config.find(key);
  return value == config.end() || value->is_null() ? nullptr : &*value;
}

std::string shown(const json& value) { return value.is_structured() ? value.type_name() : value.dump(); }

// Empty unless it is a string.
std::string text_of(const json& config, const char* key) {
  const json* value = find(config, key);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

bool is_on(const json& config, const char* key) {
  const json* value = find(config, key);
  if (value != nullptr && !value->is_boolean()) {
    throw std::runtime_error(fmt::format("{} is {:.40}, but must be true or false", key, shown(*value)));
  }
  return value != nullptr && value->get<bool>();
}

std::optional<uint32_t> count(const json& config, Keys keys) {
  for (const char* key : keys) {
    const json* value = find(config, key);
    if (value == nullptr) continue;
    const double number = value->is_number() ? value->get<double>() : 0;
    if (number < 1 || number > UINT32_MAX || number != std::floor(number)) {
      throw std::runtime_error(fmt::format("{} is {:.40}, but must be a positive whole number", key, shown(*value)));
    }
    return static_cast<uint32_t>(number);
  }
  return std::nullopt;
}

uint32_t required(const json& config, Keys keys, const char* flag) {
  if (const auto number = count(config, keys)) return *number;
  throw std::runtime_error(fmt::format("it has no {}: give {}", *keys.begin(), flag));
}

// One cache has one shape. `marks` are the keys by which a config says that some layers differ in the setting.
void require_uniform(const json& config, const char* setting, Keys marks, const char* flag) {
  const auto fail = [&](const char* key) {
    throw std::runtime_error(fmt::format("it has {}, so {} varies by layer: give {}", key, setting, flag));
  };
  for (const char* mark : marks) {
    if (find(config, mark) != nullptr) fail(mark);
  }
  if (const json* layers = find(config, "per_layer_config")) {
    for (const json& layer : *layers) {
      if (find(layer, setting) != nullptr) fail("per_layer_config");
    }
  }
}

uint32_t kv_heads_of(const json& config) {
  require_uniform(config, "num_key_value_heads",
                  {"num_key_value_heads_per_layer", "num_global_key_value_heads", "block_configs"}, "--kv-heads");
  // The first Falcons keep a num_kv_heads that multi_query overrules. The later architecture ignores multi_query.
  if (is_on(config, "multi_query") && !is_on(config, "new_decoder_architecture")) return 1;
  if (is_on(config, "multi_query_attention")) return required(config, {"multi_query_group_num"}, "--kv-heads");
  if (const auto heads = count(config, kKvHeads)) return *heads;
  if (const json* attention = find(config, "attn_config")) {  // MPT and DBRX
    if (text_of(*attention, "attn_type") == "multiquery_attention") return 1;
    if (const auto heads = count(*attention, kKvHeads)) return *heads;
  }
  return required(config, kHeads, "--kv-heads");
}

uint32_t head_dim_of(const json& config) {
  require_uniform(config, "head_dim", {"global_head_dim"}, "--head-dim");
  if (const auto dim = count(config, kHeadDim)) return *dim;
  // Gemma's configs leave out a head_dim that has the family's default, which is not hidden size over heads.
  if (text_of(config, "model_type").starts_with("gemma")) return 256;
  const uint32_t hidden = required(config, kHiddenSize, "--head-dim");
  const uint32_t heads = required(config, kHeads, "--head-dim");
  if (hidden % heads != 0) {
    throw std::runtime_error(fmt::format("a hidden size of {} is not a multiple of {} heads", hidden, heads));
  }
  return hidden / heads;
}

void require_servable(const json& config) {
  if (find(config, "kv_lora_rank") != nullptr) {
    throw std::runtime_error("it has kv_lora_rank, but attnd does not serve latent attention (MLA)");
  }
  if (is_on(config, "is_encoder_decoder")) {
    throw std::runtime_error("is_encoder_decoder is true, but attnd serves only causal self-attention");
  }
}

void require_values_as_wide(const json& config, uint32_t head_dim) {
  if (const auto v_dim = count(config, {"v_head_dim"}); v_dim && *v_dim != head_dim) {
    throw std::runtime_error(fmt::format("v_head_dim is {}, but must equal the keys' {}", *v_dim, head_dim));
  }
}

// What transformers assumes for the families that multimodal models most often nest.
json defaults_of(const std::string& model_type) {
  const json families = json::parse(R"({
    "llama":       {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096},
    "mistral":     {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096, "num_key_value_heads": 8},
    "gemma":       {"num_hidden_layers": 28, "num_key_value_heads": 16},
    "gemma2":      {"num_hidden_layers": 26, "num_key_value_heads": 4},
    "gemma3_text": {"num_hidden_layers": 26, "num_key_value_heads": 4},
    "qwen3":       {"head_dim": 128}
  })");
  return families.value(model_type, json::object());
}

// A multimodal model nests its language model's settings, and may leave out those that have the family's default.
json language_model_of(const json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    const json* nested = find(config, key);
    if (nested == nullptr || !nested->is_object()) continue;
    json filled = defaults_of(text_of(*nested, "model_type"));
    filled.update(*nested);
    return filled;
  }
  return config;
}

}  // namespace

ModelShape read_model_shape(const std::string& path, ModelShape given) {
  try {
    const json whole = read_json(std::filesystem::is_directory(path) ? path + "/config.json" : path);
    if (!whole.is_object()) throw std::runtime_error("it is not a JSON object");
    const json config = language_model_of(whole);
    require_servable(config);
    if (!given.layers) given.layers = required(config, kLayers, "--layers");
    if (!given.kv_heads) given.kv_heads = kv_heads_of(config);
    if (!given.head_dim) given.head_dim = head_dim_of(config);
    require_values_as_wide(config, *given.head_dim);
    return given;
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("--model {}: {:.300}", quote(path), error.what()));
  }
}

}  // namespace attnd::server
