// The cache's shape, from a Hugging Face config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attnd/runtime/config.h"

namespace attnd::server {

struct ModelShape {
  std::optional<uint32_t> layers;
  std::optional<uint32_t> kv_heads;
  std::optional<uint32_t> head_dim;
  // With a window or chunks, a layer gives pages back. The scheduler's own pages can have neither.
  bool has_windows = false;
  bool has_chunks = true;

  // Only a model sets the rest.
  std::vector<LayerConfig> by_layer;  // empty if the three numbers say it all
  // Where only some of the model's layers have a K/V cache, the model's index for each layer of ours. Else empty.
  std::vector<uint32_t> model_layers;
  std::vector<std::string> findings;  // for the log
};

// Fills in what `given` lacks, and needs nothing else of the file. `path` may also be the model's folder.
// Throws std::runtime_error, with one line that names the file and the cause.
ModelShape read_model_shape(const std::string& path, const ModelShape& given);

}  // namespace attnd::server
