// A language model's settings as transformers sees them: those of its config.json, over its family's defaults.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attnd::server {

// One setting's names in different model families, the usual one first. A nested key is "outer.inner".
using Keys = std::initializer_list<std::string_view>;

// Everything here throws std::runtime_error: for a file that cannot be read, for a value of the wrong type, and for a
// key that is left out where its family works the default out from other keys.
class ModelSettings {
 public:
  // `path` may also be the model's folder.
  explicit ModelSettings(const std::string& path);
  ~ModelSettings();

  // Those that are set to something other than null or false.
  std::vector<std::string> keys() const;
  bool has(Keys keys) const;
  bool is_switch(std::string_view key) const;
  // For a list, whether each of its elements does.
  bool equals(std::string_view key, uint32_t number) const;

  bool is_on(std::string_view key) const;
  std::optional<uint32_t> count(Keys keys, uint32_t least = 1) const;
  uint32_t required_count(Keys keys) const;
  std::optional<std::string> text(std::string_view key) const;
  std::optional<std::vector<std::string>> texts(Keys keys) const;
  std::optional<std::vector<uint32_t>> indices(Keys keys) const;

 private:
  struct Values;
  std::unique_ptr<const Values> values_;
};

bool contains_any(std::string_view key, Keys parts);

}  // namespace attnd::server
