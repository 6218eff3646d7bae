// The cache's shape, from a Hugging Face config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnd::server {

struct ModelShape {
  std::optional<uint32_t> layers;
  std::optional<uint32_t> kv_heads;
  std::optional<uint32_t> head_dim;
  // Where only some of the model's layers have a K/V cache, the model's index for each layer of ours. Else empty.
  std::vector<uint32_t> model_layers;
};

// Fills in what `given` lacks, and needs nothing else of the file. `path` may also be the model's folder.
// Throws std::runtime_error, with one line that names the file and the cause.
ModelShape read_model_shape(const std::string& path, ModelShape given);

}  // namespace attnd::server
