// Which of a model's layers have a K/V cache.
#pragma once

#include <vector>

#include "attnd/server/config/model_settings.h"

namespace attnd::server {

// One entry for each of the model's layers. Throws std::runtime_error where the settings do not tell.
std::vector<bool> layers_with_cache(const ModelSettings& settings);

// A key that only a model with recurrent or convolutional layers has, if there is one.
std::optional<std::string> recurrent_key(const ModelSettings& settings);

}  // namespace attnd::server
