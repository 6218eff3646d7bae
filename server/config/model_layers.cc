#include "attnd/server/config/model_layers.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <stdexcept>

#include "attnd/server/base/quote.h"

namespace attnd::server {
namespace {

using Layers = std::vector<LayerKind>;
using enum LayerKind;

const Keys kLayers = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "layers"};
constexpr std::string_view kCountedFromOne = "linear_attn_config.full_attn_layers";
constexpr uint32_t kMostLayers = 1 << 16;

const Keys kOthers = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"};

LayerKind attending_if(bool attends) { return attends ? kAttention : kNoCache; }

// A hybrid layer has both attention and a recurrent part.
LayerKind kind_named(const std::string& name) {
  if (name == "attention") return kAttention;
  if (name == "full_attention" || name == "hybrid") return kFull;
  if (name == "sliding_attention" || name == "hybrid_sliding") return kSliding;
  if (name == "chunked_attention") return kChunked;
  if (std::ranges::count(kOthers, name) > 0) return kNoCache;
  throw std::runtime_error(fmt::format("it has layers of type {}, whose cache attnd does not know", quote(name)));
}

Layers from_kinds(const std::vector<std::string>& names) {
  Layers layers(names.size());
  std::ranges::transform(names, layers.begin(), kind_named);
  return layers;
}

// For the families that have an entry for each layer.
std::optional<Layers> listed(const ModelSettings& settings) {
  if (settings.has({kCountedFromOne})) return std::nullopt;
  if (const auto kinds = settings.texts({"layer_types", "layers_block_type", "mixer_types"})) return from_kinds(*kinds);
  Layers layers;
  if (const auto pattern = settings.text("hybrid_override_pattern")) {
    if (pattern->find_first_not_of("*ME-") != std::string::npos) {
      throw std::runtime_error("hybrid_override_pattern has a character other than *, M, E and -");
    }
    for (const char kind : *pattern) layers.push_back(attending_if(kind == '*'));
    return layers;
  }
  const auto types = settings.indices({"attn_type_list"});
  if (!types) return std::nullopt;
  for (const uint32_t type : *types) layers.push_back(attending_if(type != 0));
  return layers;
}

// For the families that have a rule.
Layers by_rule(const ModelSettings& settings, uint32_t total) {
  const auto where = [&](const auto& attends) {
    Layers layers;
    for (uint32_t layer = 0; layer < total; ++layer) layers.push_back(attending_if(attends(layer)));
    return layers;
  };
  if (const auto numbers = settings.indices({kCountedFromOne})) {
    return where([&](uint32_t layer) { return std::ranges::count(*numbers, layer + 1) > 0; });
  }
  if (const auto indices = settings.indices({"attn_layer_indices", "full_attn_idxs", "attn_layer_idx"})) {
    return where([&](uint32_t layer) { return std::ranges::count(*indices, layer) > 0; });
  }
  if (const auto interval = settings.count({"full_attention_interval"})) {
    return where([&](uint32_t layer) { return (layer + 1) % *interval == 0; });
  }
  const auto period = settings.count({"attn_layer_period"});
  if (const auto offset = settings.count({"attn_layer_offset"}, 0); period && offset) {
    return where([&](uint32_t layer) { return layer % *period == *offset; });
  }
  if (const auto kinds = settings.texts({"block_types"})) {
    const Layers cycle = from_kinds(*kinds);
    return where([&](uint32_t layer) { return cycle[layer % cycle.size()] != kNoCache; });
  }
  if (const auto key = recurrent_key(settings)) {
    throw std::runtime_error(fmt::format("it has {}, but does not say which of its layers are recurrent", quote(*key)));
  }
  return where([](uint32_t /*layer*/) { return true; });
}

// For a file that does not list the kind of each layer's attention.
LayerKind reach_of(const ModelSettings& settings, uint32_t layer) {
  if (settings.has({"attention_chunk_size"})) {
    const auto rotary = settings.indices({"no_rope_layers"});  // 1 for a layer that does have rotary embedding
    if (rotary && layer < rotary->size()) return (*rotary)[layer] != 0 ? kChunked : kFull;
    const auto interval = settings.count({"no_rope_layer_interval"});
    if (!interval) return kAttention;
    return (layer + 1) % *interval != 0 ? kChunked : kFull;
  }
  const bool is_off = settings.is_switch("use_sliding_window") && !settings.is_on("use_sliding_window");
  if (is_off || !settings.has(kWindow) || settings.equals("sliding_window", 0)) return kFull;
  if (settings.is_on("slides_in_every_layer")) return kSliding;
  const auto period = settings.is_on("slides_by_pattern") ? settings.count({"sliding_window_pattern"}) : std::nullopt;
  if (!period) return kAttention;
  return (layer + 1) % *period != 0 ? kSliding : kFull;
}

// A layer that runs several times in a pass may keep keys and values for each time.
void require_one_pass(const ModelSettings& settings) {
  if (settings.has({"num_layers_per_stack"})) return;  // HRM has then counted them all in num_hidden_layers
  for (const char* key :
       {"n_recurrent_loops", "loop_num_passes", "total_ut_steps", "loop_num", "num_loops", "H_cycles"}) {
    if (settings.count({key}, 0) > 1U) throw std::runtime_error(fmt::format("it has {}, so it repeats layers", key));
  }
}

}  // namespace

std::optional<std::string> recurrent_key(const ModelSettings& settings) {
  for (const std::string& key : settings.keys()) {
    if (contains_any(key, {"mamba", "ssm_", "state_size", "d_state", "linear_attn", "linear_conv", "linear_num_",
                           "lightning_", "lru_width", "conv_L_cache", "mb_per_layer", "layer_group_size"}) &&
        !contains_any(key, {"hidden_state"})) {
      return key;
    }
  }
  return std::nullopt;
}

std::vector<LayerKind> kinds_of_layers(const ModelSettings& settings) {
  require_one_pass(settings);
  std::optional<Layers> layers = listed(settings);
  // A decoder that was cut from an encoder-decoder keeps the encoder's count too.
  std::optional<uint32_t> total = settings.count({"decoder_layers"});
  // LongCat counts pairs of layers under this name.
  if (settings.is_on("has_pairs_of_layers") && !settings.has({"num_hidden_layers"})) {
    total = 2 * std::min(settings.required_count({"num_layers"}), kMostLayers);
  }
  if (!total) total = layers && !settings.has(kLayers) ? layers->size() : settings.required_count(kLayers);
  if (*total > kMostLayers) throw std::runtime_error(fmt::format("it has {} layers, which no model does", *total));
  if (!layers) layers = by_rule(settings, *total);

  // A list may go on to the layers of a draft head, which is a model of its own.
  if (layers->size() != *total &&
      layers->size() != *total + settings.count({"num_nextn_predict_layers"}, 0).value_or(0)) {
    throw std::runtime_error(fmt::format("it has {} layers, but lists the types of {}", *total, layers->size()));
  }
  layers->resize(*total);
  for (uint32_t layer = 0; layer < *total; ++layer) {
    if ((*layers)[layer] == kAttention) (*layers)[layer] = reach_of(settings, layer);
  }
  // These last layers attend to the keys and values of earlier ones.
  const uint32_t sharing = settings.count({"num_kv_shared_layers"}, 0).value_or(0);
  std::fill_n(layers->rbegin(), std::min(sharing, *total), kNoCache);
  return *layers;
}

}  // namespace attnd::server
