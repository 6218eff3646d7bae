#include "attnd/server/config/model_config.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <charconv>
#include <map>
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

constexpr std::string_view kPerLayer = "per_layer_config.";
constexpr std::string_view kHeadsByLayer = "num_key_value_heads_per_layer";

// A setting that a layer may have of its own, and its names for the layers of one kind.
struct Varying {
  std::string_view key;
  std::string_view if_sliding;
  std::string_view if_full;  // of a file without per_layer_config
};
constexpr Varying kOwnKvHeads = {"num_key_value_heads", "swa_num_key_value_heads", "num_global_key_value_heads"};
constexpr Varying kOwnHeadDim = {"head_dim", "swa_head_dim", "global_head_dim"};
constexpr Varying kOwnValueDim = {"v_head_dim", "swa_v_head_dim"};

bool is_name_of(const Varying& setting, std::string_view key) {
  return key == setting.if_sliding || key == setting.if_full ||
         (key.starts_with(kPerLayer) && key.substr(key.rfind('.') + 1) == setting.key);
}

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

[[noreturn]] void fail_as_varying(std::string_view key, std::string_view setting) {
  throw std::runtime_error(
      fmt::format("it has {}, so {} varies by layer in a way that attnd cannot tell", quote(key), setting));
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
    if (is_name_of(kOwnKvHeads, key) || key == kHeadsByLayer) continue;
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
    if (is_name_of(kOwnHeadDim, key) || is_name_of(kOwnValueDim, key)) continue;
    if (key.ends_with("head_dim") && is_for_some_layers(key) && !is_for_another_part(key) &&
        !settings.equals(key, dim)) {
      fail_as_varying(key, "head_dim");
    }
  }
  return dim;
}

// Adds the flag that would stand in for a setting that cannot be read.
auto or_give(const char* flag, auto read) try { return read(); } catch (const std::runtime_error& error) {
  throw std::runtime_error(fmt::format("{}: give {}", error.what(), flag));
}

// One of the model's layers that has a K/V cache.
struct ModelLayer {
  LayerKind kind = LayerKind::kAttention;
  std::optional<uint32_t> index;  // not known where --layers gives only their number
};

class LayerReader {
 public:
  LayerReader(const ModelSettings& settings, const ModelShape& given) : settings_(settings), given_(given) {
    for (const std::string& key : settings.keys()) {
      uint32_t index = 0;
      if (key.starts_with(kPerLayer) &&
          std::from_chars(&key[kPerLayer.size()], std::to_address(key.end()), index).ec == std::errc()) {
        own_keys_[key.substr(key.rfind('.') + 1)][index] = key;
      }
    }
    if (settings.has({"kv_lora_rank"})) return;
    if (!given.head_dim) head_dim_ = or_give("--head-dim", [&] { return head_dim_of(settings); });
    if (!given.kv_heads) kv_heads_ = or_give("--kv-heads", [&] { return kv_heads_of(settings); });
  }

  LayerConfig shape_of(const ModelLayer& layer) const {
    LayerConfig shape = settings_.has({"kv_lora_rank"}) ? latent_heads(layer) : heads(layer);
    if (given_.has_chunks && layer.kind == LayerKind::kChunked) {
      shape.chunk = or_give("--layers", [&] { return settings_.count({"attention_chunk_size"}).value_or(0); });
    }
    if (given_.has_windows) shape.window = or_give("--free-windows off", [&] { return window_of(layer); });
    return shape;
  }

 private:
  LayerConfig heads(const ModelLayer& layer) const {
    const uint32_t dim =
        given_.head_dim ? *given_.head_dim : or_give("--head-dim", [&] { return own(kOwnHeadDim, layer, head_dim_); });
    const uint32_t count =
        given_.kv_heads ? *given_.kv_heads : or_give("--kv-heads", [&] { return own_kv_heads(layer); });
    const uint32_t v_dim = own(kOwnValueDim, layer, settings_.count({"v_head_dim"}).value_or(dim));
    if (v_dim > dim) {
      throw std::runtime_error(fmt::format("v_head_dim is {}, but attnd needs at most the keys' {}", v_dim, dim));
    }
    return {count, dim, v_dim == dim ? 0 : v_dim};
  }

  LayerConfig latent_heads(const ModelLayer& layer) const {
    const auto width = [&](std::string_view key) { return own({key}, layer, settings_.required_count({key})); };
    const uint32_t rank = width("kv_lora_rank");
    const uint32_t dim = std::min<uint64_t>(uint64_t{rank} + width("qk_rope_head_dim"), UINT32_MAX);
    return {.kv_heads = given_.kv_heads.value_or(1),
            .head_dim = given_.head_dim.value_or(dim),
            .v_dim = rank,
            .latent = true};
  }

  uint32_t own_kv_heads(const ModelLayer& layer) const {
    if (settings_.has({kHeadsByLayer}) && !settings_.equals(kHeadsByLayer, kv_heads_)) {
      const std::vector<uint32_t> counts = settings_.indices({kHeadsByLayer}).value();
      if (!layer.index || *layer.index >= counts.size()) fail_as_varying(kHeadsByLayer, kOwnKvHeads.key);
      return counts[*layer.index];
    }
    Varying setting = kOwnKvHeads;
    if (!settings_.is_on("attention_k_eq_v")) setting.if_full = {};  // Gemma 4 ignores it then
    if (!settings_.is_on("doubles_kv_if_sliding")) return own(setting, layer, kv_heads_);
    if (layer.kind == LayerKind::kAttention) fail_as_varying("model_type", setting.key);
    return layer.kind == LayerKind::kSliding ? 2 * kv_heads_ : kv_heads_;
  }

  uint32_t window_of(const ModelLayer& layer) const {
    if (layer.kind == LayerKind::kAttention) throw std::runtime_error("attnd cannot tell which of its layers slide");
    return layer.kind == LayerKind::kSliding ? own({"sliding_window"}, layer, settings_.required_count(kWindow)) : 0;
  }

  uint32_t own(const Varying& setting, const ModelLayer& layer, uint32_t usual) const {
    const auto require_usual = [&](std::string_view key) {
      if (!settings_.equals(key, usual)) fail_as_varying(key, setting.key);
    };
    if (const auto keys = own_keys_.find(setting.key); keys != own_keys_.end()) {
      if (!layer.index) {
        for (const auto& [index, key] : keys->second) require_usual(key);
      } else if (const auto key = keys->second.find(*layer.index); key != keys->second.end()) {
        return settings_.required_count({key->second});
      }
    }
    const std::string_view if_full = settings_.has({"per_layer_config"}) ? "" : setting.if_full;
    for (const auto& [key, kind] : {std::pair(setting.if_sliding, LayerKind::kSliding), {if_full, LayerKind::kFull}}) {
      if (key.empty() || !settings_.has({key})) continue;
      if (layer.kind == kind) return settings_.required_count({key});
      if (layer.kind == LayerKind::kAttention) require_usual(key);
    }
    return usual;
  }

  const ModelSettings& settings_;
  const ModelShape& given_;
  std::map<std::string, std::map<uint32_t, std::string>, std::less<>> own_keys_;  // by setting, and then by layer
  uint32_t head_dim_ = 0;
  uint32_t kv_heads_ = 0;
};

// The errors from here on are those that no flag would mend.

[[noreturn]] void fail_as_without_attention() {
  throw std::runtime_error("none of its layers has attention, so attnd has nothing to hold for this model");
}

void require_servable(const ModelSettings& settings) {
  if (settings.has({"kv_lora_rank"}) && settings.has({"index_topk"})) {
    throw std::runtime_error("it has sparse latent attention (index_topk), whose choice of keys attnd does not make");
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

std::vector<ModelLayer> layers_of(const ModelSettings& settings, ModelShape& shape) {
  if (shape.layers) return std::vector<ModelLayer>(1);  // they must all be alike
  const std::vector<LayerKind> kinds = or_give("--layers", [&] { return kinds_of_layers(settings); });
  std::vector<ModelLayer> layers;
  for (uint32_t index = 0; index < kinds.size(); ++index) {
    if (kinds[index] != LayerKind::kNoCache) layers.push_back({kinds[index], index});
  }
  if (layers.empty()) fail_as_without_attention();
  if (layers.size() < kinds.size()) {
    for (const ModelLayer& layer : layers) shape.model_layers.push_back(*layer.index);
  }

  const auto count = [&](LayerKind kind) { return std::ranges::count(kinds, kind); };
  const auto sliding = count(LayerKind::kSliding);
  const auto chunked = count(LayerKind::kChunked);
  shape.findings.push_back(
      fmt::format("the model has {} layers, of which {} have a K/V cache: {} sliding and {} chunked", kinds.size(),
                  layers.size(), sliding, chunked));
  if (sliding > 0 && !shape.has_windows) {
    shape.findings.emplace_back("the sliding layers keep all their pages: --free-windows on gives back the old ones");
  }
  if (chunked > 0 && !shape.has_chunks) {
    shape.findings.emplace_back("the chunked layers are plain ones here, as the scheduler has pages of its own");
  }
  return layers;
}

}  // namespace

ModelShape read_model_shape(const std::string& path, const ModelShape& given) try {
  const ModelSettings settings(path);
  require_servable(settings);
  ModelShape shape = given;
  const std::vector<ModelLayer> layers = layers_of(settings, shape);
  const LayerReader reader(settings, given);
  for (const ModelLayer& layer : layers) shape.by_layer.push_back(reader.shape_of(layer));

  const LayerConfig first = shape.by_layer.front();
  shape.layers = given.layers.value_or(layers.size());
  shape.kv_heads = first.kv_heads;
  shape.head_dim = first.head_dim;
  if (std::ranges::count(shape.by_layer, LayerConfig{first.kv_heads, first.head_dim}) == std::ssize(layers)) {
    shape.by_layer.clear();
  } else {
    shape.by_layer.resize(std::min<uint32_t>(*shape.layers, UINT16_MAX), first);  // the engine refuses far fewer
  }
  return shape;
} catch (const std::exception& error) {
  throw std::runtime_error(fmt::format("--model {}: {:.300}", quote(path), error.what()));
}

}  // namespace attnd::server
