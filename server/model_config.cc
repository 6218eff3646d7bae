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
  return json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

// Null counts as absent.
const json* find(const json& config, const char* key) {
  const auto value = config.find(key);
  return value == config.end() || value->is_null() ? nullptr : &*value;
}

std::string shown(const json& value) { return value.is_structured() ? value.type_name() : value.dump(); }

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

uint32_t kv_heads_of(const json& config) {
  // The first Falcons keep a num_kv_heads that multi_query overrules. The later architecture ignores multi_query.
  if (is_on(config, "multi_query") && !is_on(config, "new_decoder_architecture")) return 1;
  if (is_on(config, "multi_query_attention")) return required(config, {"multi_query_group_num"}, "--kv-heads");
  const json* attention = find(config, "attn_config");  // MPT and DBRX
  if (const auto heads = count(attention != nullptr ? *attention : config, kKvHeads)) return *heads;
  return required(config, kHeads, "--kv-heads");
}

uint32_t head_dim_of(const json& config) {
  if (const auto dim = count(config, kHeadDim)) return *dim;
  // Gemma's configs leave out a head_dim that has the family's default, which is not hidden size over heads.
  if (const json* type = find(config, "model_type"); type != nullptr && shown(*type).starts_with("\"gemma")) return 256;
  const uint32_t hidden = required(config, kHiddenSize, "--head-dim");
  const uint32_t heads = required(config, kHeads, "--head-dim");
  if (hidden % heads != 0) {
    throw std::runtime_error(fmt::format("a hidden size of {} is not a multiple of {} heads", hidden, heads));
  }
  return hidden / heads;
}

void require_servable(const json& config, uint32_t head_dim) {
  if (find(config, "kv_lora_rank") != nullptr) {
    throw std::runtime_error("it has kv_lora_rank, but attnd does not serve latent attention (MLA)");
  }
  if (is_on(config, "is_encoder_decoder")) {
    throw std::runtime_error("is_encoder_decoder is true, but attnd serves only causal self-attention");
  }
  if (const auto v_dim = count(config, {"v_head_dim"}); v_dim && *v_dim != head_dim) {
    throw std::runtime_error(fmt::format("v_head_dim is {}, but must equal the keys' {}", *v_dim, head_dim));
  }
}

// A multimodal model nests its language model's settings.
const json& language_model_of(const json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (const json* nested = find(config, key); nested != nullptr && nested->is_object()) return *nested;
  }
  return config;
}

}  // namespace

ModelShape read_model_shape(const std::string& path, ModelShape given) {
  try {
    const json whole = read_json(std::filesystem::is_directory(path) ? path + "/config.json" : path);
    if (!whole.is_object()) throw std::runtime_error("it is not a JSON object");
    const json& config = language_model_of(whole);
    if (!given.layers) given.layers = required(config, kLayers, "--layers");
    if (!given.kv_heads) given.kv_heads = kv_heads_of(config);
    if (!given.head_dim) given.head_dim = head_dim_of(config);
    require_servable(config, *given.head_dim);
    return given;
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("--model {:?}: {:.300}", path, error.what()));
  }
}

}  // namespace attnd::server
