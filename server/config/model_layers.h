// Which of a model's layers have a K/V cache, and how far back each sees.
#pragma once

#include <vector>

#include "attnd/server/config/model_settings.h"

namespace attnd::server {

inline const Keys kWindow = {"sliding_window", "sliding_window_size", "attention_window_size"};

enum class LayerKind : uint8_t {
  kNoCache,
  kAttention,  // the settings do not say which of the next three it is
  kFull,
  kSliding,
  kChunked,
};

// One entry for each of the model's layers. Throws std::runtime_error where the settings do not tell which attend.
std::vector<LayerKind> kinds_of_layers(const ModelSettings& settings);

// A key that only a model with recurrent or convolutional layers has, if there is one.
std::optional<std::string> recurrent_key(const ModelSettings& settings);

}  // namespace attnd::server
