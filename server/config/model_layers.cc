#include "attnd/server/config/model_layers.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <stdexcept>

#include "attnd/server/base/quote.h"

namespace attnd::server {
namespace {

using Layers = std::vector<bool>;

const Keys kLayers = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "layers"};
constexpr uint32_t kMostLayers = 1 << 16;

// A hybrid layer has both attention and a recurrent part.
const Keys kAttending = {"full_attention", "sliding_attention", "chunked_attention", "attention",
                         "hybrid",         "hybrid_sliding"};
const Keys kOthers = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"};

Layers from_kinds(const std::vector<std::string>& kinds) {
  Layers layers;
  for (const std::string& kind : kinds) {
    layers.push_back(std::ranges::count(kAttending, kind) > 0);
    if (!layers.back() && std::ranges::count(kOthers, kind) == 0) {
      throw std::runtime_error(fmt::format("it has layers of type {}, whose cache attnd does not know", quote(kind)));
    }
  }
  return layers;
}

// For the families that have an entry for each layer.
std::optional<Layers> listed(const ModelSettings& settings) {
  if (const auto kinds = settings.texts({"layer_types", "layers_block_type", "mixer_types"})) return from_kinds(*kinds);
  Layers layers;
  if (const auto pattern = settings.text("hybrid_override_pattern")) {
    if (pattern->find_first_not_of("*ME-") != std::string::npos) {
      throw std::runtime_error("hybrid_override_pattern has a character other than *, M, E and -");
    }
    for (const char kind : *pattern) layers.push_back(kind == '*');
    return layers;
  }
  if (const auto types = settings.indices({"attn_type_list"})) return Layers(types->begin(), types->end());
  return std::nullopt;
}

// For the families that have a rule.
Layers by_rule(const ModelSettings& settings, uint32_t total) {
  const auto where = [&](const auto& attends) {
    Layers layers;
    for (uint32_t layer = 0; layer < total; ++layer) layers.push_back(attends(layer));
    return layers;
  };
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
    return where([&](uint32_t layer) { return cycle[layer % cycle.size()]; });
  }
  if (const auto key = recurrent_key(settings)) {
    throw std::runtime_error(fmt::format("it has {}, but does not say which of its layers are recurrent", quote(*key)));
  }
  return where([](uint32_t /*layer*/) { return true; });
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

std::vector<bool> layers_with_cache(const ModelSettings& settings) {
  require_one_pass(settings);
  std::optional<Layers> layers = listed(settings);
  // A decoder that was cut from an encoder-decoder keeps the encoder's count too.
  std::optional<uint32_t> total = settings.count({"decoder_layers"});
  if (!total) total = layers && !settings.has(kLayers) ? layers->size() : settings.required_count(kLayers);
  if (*total > kMostLayers) throw std::runtime_error(fmt::format("it has {} layers, which no model does", *total));
  if (!layers) layers = by_rule(settings, *total);

  // A list may go on to the layers of a draft head, which is a model of its own.
  if (layers->size() != *total &&
      layers->size() != *total + settings.count({"num_nextn_predict_layers"}, 0).value_or(0)) {
    throw std::runtime_error(fmt::format("it has {} layers, but lists the types of {}", *total, layers->size()));
  }
  layers->resize(*total);
  // These last layers attend to the keys and values of earlier ones.
  const uint32_t sharing = settings.count({"num_kv_shared_layers"}, 0).value_or(0);
  std::fill_n(layers->rbegin(), std::min(sharing, *total), false);
  return *layers;
}

}  // namespace attnd::server
