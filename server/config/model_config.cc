#include "attnd/server/config/model_config.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <stdexcept>

#include "attnd/server/base/quote.h"
#include "attnd/server/config/model_layers.h"
#include "attnd/server/config/model_settings.h"

namespace attnd::server {
namespace {

const Keys kHeads = {"num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"};
const Keys kHiddenSize = {"hidden_size", "n_embd", "n_embed", "d_model", "dim", "emb_dim", "embed_dim"};
const Keys kHeadDim = {"head_dim", "attention_head_dim", "kv_channels", "attention_head_size", "d_head", "dim_head"};
const Keys kKvHeads = {"num_key_value_heads",  "num_kv_heads",          "n_kv_heads", "n_head_kv", "kv_n_heads",
                       "num_attention_groups", "attn_config.kv_n_heads"};

// Whether the key is about some of the attention layers, and not all.
bool is_for_some_layers(std::string_view key) {
  return contains_any(key, {"swa_", "sliding", "window", "local", "global", "per_layer", "other"});
}

// Whether the key is about something other than the decoder's attention.
bool is_for_another_part(std::string_view key) {
  return contains_any(key, {"linear", "mamba", "ssm", "index", "vision", "visual", "audio", "encoder", "perceiver",
                            "resampler", "cross", "mtp"});
}

bool looks_like_kv_heads(std::string_view key) {
  if (is_for_another_part(key) || contains_any(key, {"dim", "head_size", "multi_query"})) return false;
  const bool is_of_kv =
      contains_any(key, {"kv", "key_value", "keyvalue", "key_head", "value_head", "_k_head", "_v_head"});
  return (is_of_kv && contains_any(key, {"head", "group"})) ||
         contains_any(key, {"query_group", "attention_group", "attn_group", "head_group", "gqa", "mqa"});
}

[[noreturn]] void fail_as_varying(const std::string& key, const char* setting) {
  throw std::runtime_error(fmt::format("it has {}, so {} varies by layer", quote(key), setting));
}

uint32_t query_heads_of(const ModelSettings& settings) {
  const auto of_decoder = settings.count({"decoder_attention_heads"});
  return of_decoder ? *of_decoder : settings.required_count(kHeads);
}

std::optional<uint32_t> stated_kv_heads(const ModelSettings& settings) {
  // The first Falcons keep a num_kv_heads that multi_query overrules. The later architecture ignores multi_query.
  if (settings.is_on("multi_query") && !settings.is_on("new_decoder_architecture")) return 1;
  if (settings.is_on("multi_query_attention")) return settings.required_count({"multi_query_group_num"});
  if (settings.text("attn_config.attn_type") == "multiquery_attention") return 1;
  return settings.count(kKvHeads);
}

uint32_t kv_heads_of(const ModelSettings& settings) {
  if (settings.has({"block_configs"})) fail_as_varying("block_configs", "num_key_value_heads");
  const std::optional<uint32_t> stated = stated_kv_heads(settings);
  const uint32_t heads = stated ? *stated : query_heads_of(settings);
  for (const std::string& key : settings.keys()) {
    if (!looks_like_kv_heads(key) || std::ranges::count(kKvHeads, key) > 0) continue;
    if (is_for_some_layers(key)) {
      if (!settings.equals(key, heads)) fail_as_varying(key, "num_key_value_heads");
    } else if (!stated || !(settings.equals(key, heads) || settings.is_switch(key))) {
      throw std::runtime_error(
          fmt::format("it has {}, which looks like a K/V head count but is not one that attnd knows", quote(key)));
    }
  }
  return heads;
}

uint32_t usual_head_dim(const ModelSettings& settings) {
  const uint32_t hidden = settings.required_count(kHiddenSize);
  const uint32_t heads = query_heads_of(settings);
  if (hidden % heads != 0) {
    throw std::runtime_error(fmt::format("a hidden size of {} is not a multiple of {} heads", hidden, heads));
  }
  return hidden / heads;
}

uint32_t head_dim_of(const ModelSettings& settings) {
  const std::optional<uint32_t> stated = settings.count(kHeadDim);
  const uint32_t dim = stated ? *stated : usual_head_dim(settings);
  for (const std::string& key : settings.keys()) {
    if (key.ends_with("head_dim") && is_for_some_layers(key) && !is_for_another_part(key) &&
        !settings.equals(key, dim)) {
      fail_as_varying(key, "head_dim");
    }
  }
  return dim;
}

// Adds the flag that would stand in for a setting that cannot be read.
template <typename Read>
auto or_give(const char* flag, Read read, const ModelSettings& settings) try {
  return read(settings);
} catch (const std::runtime_error& error) {
  throw std::runtime_error(fmt::format("{}: give {}", error.what(), flag));
}

// The errors from here on are those that no flag would mend.

[[noreturn]] void fail_as_without_attention() {
  throw std::runtime_error("none of its layers has attention, so attnd has nothing to hold for this model");
}

void require_servable(const ModelSettings& settings) {
  if (settings.has({"kv_lora_rank"})) {
    throw std::runtime_error("it has latent attention (MLA, kv_lora_rank), which attnd does not serve");
  }
  if (settings.is_on("is_encoder_decoder")) {
    throw std::runtime_error("is_encoder_decoder is true, but attnd serves only causal self-attention");
  }
  if (settings.is_on("has_no_kv_cache")) {
    throw std::runtime_error("models of its model_type have no K/V cache: give a causal language model's config");
  }
  if (recurrent_key(settings) && !settings.has(kHeads) && !settings.has(kKvHeads) &&
      !settings.has({"attn_layer_idx"})) {
    fail_as_without_attention();
  }
}

void require_values_as_wide(const ModelSettings& settings, uint32_t head_dim) {
  if (const auto v_dim = settings.count({"v_head_dim"}); v_dim && *v_dim != head_dim) {
    throw std::runtime_error(
        fmt::format("v_head_dim is {}, but attnd needs it to equal the keys' {}", *v_dim, head_dim));
  }
}

void read_layers(const ModelSettings& settings, ModelShape& shape) {
  const std::vector<bool> has_cache = or_give("--layers", layers_with_cache, settings);
  for (uint32_t layer = 0; layer < has_cache.size(); ++layer) {
    if (has_cache[layer]) shape.model_layers.push_back(layer);
  }
  if (shape.model_layers.empty()) fail_as_without_attention();
  shape.layers = shape.model_layers.size();
  if (shape.layers == has_cache.size()) shape.model_layers.clear();
}

}  // namespace

ModelShape read_model_shape(const std::string& path, ModelShape given) try {
  const ModelSettings settings(path);
  require_servable(settings);
  if (!given.layers) read_layers(settings, given);
  if (!given.head_dim) given.head_dim = or_give("--head-dim", head_dim_of, settings);
  require_values_as_wide(settings, *given.head_dim);
  if (!given.kv_heads) given.kv_heads = or_give("--kv-heads", kv_heads_of, settings);
  return given;
} catch (const std::exception& error) {
  throw std::runtime_error(fmt::format("--model {}: {:.300}", quote(path), error.what()));
}

}  // namespace attnd::server
