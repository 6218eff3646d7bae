#include "attnd/server/config/model_settings.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace attnd::server {
namespace {

using nlohmann::json;

constexpr std::string_view kFamilies =
#include "attnd/server/config/model_families.inc"
    ;
// In that table, a default that the family works out from other keys.
constexpr const char* kComputed = "computed";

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
  // Copying a value recurses, so what lies deeper than any setting is dropped.
  const auto is_shallow = [](int depth, json::parse_event_t /*event*/, json& /*value*/) { return depth < 8; };
  return json::parse(text, is_shallow, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

json defaults_of(const json& config) {
  const json model_type = config.value("model_type", json());
  for (const json& row : json::parse(kFamilies)) {
    if (std::find(row[0].begin(), row[0].end(), model_type) != row[0].end()) return row[1];
  }
  return json::object();
}

const json* nested_language_model(const json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "thinker_config"}) {
    if (const auto part = config.find(key); part != config.end() && part->is_object()) return &*part;
  }
  return nullptr;
}

// Brings the settings of attention that some families nest up to the top, under dotted keys.
void flatten(json& flat, const json& object, const std::string& prefix) {
  for (const auto& [key, value] : object.items()) {
    const bool is_of_attention = !prefix.empty() || contains_any(key, {"attn", "attention", "per_layer_config"});
    if (is_of_attention && (value.is_object() || (value.is_array() && key == "per_layer_config"))) {
      if (key == "per_layer_config") flat[key] = true;  // even an empty one overrules the older keys
      flatten(flat, value, prefix + key + '.');
    } else {
      flat[prefix + key] = value;
    }
  }
}

struct Setting {
  std::string_view key;
  const json* value = nullptr;

  [[noreturn]] void reject(const char* rule) const {
    const std::string shown = value->is_structured() ? value->type_name() : value->dump();
    throw std::runtime_error(fmt::format("{} is {:.40}, but must be {}", key, shown, rule));
  }
};

bool is_set(const json& value) { return !value.is_null() && value != false; }

bool is_whole(const json& value, uint32_t least) {
  const double number = value.is_number() ? value.get<double>() : -1;
  return number >= least && number <= UINT32_MAX && number == std::floor(number);
}

}  // namespace

struct ModelSettings::Values {
  json given = json::object();
  json defaults;

  // A multimodal model nests its language model's settings, or has them at its top as older files do. Its own family
  // says which language model that is, unless the nested settings do.
  explicit Values(json config) : defaults(defaults_of(config)) {
    for (;;) {
      const json* nested = nested_language_model(config);
      if (nested == nullptr && !defaults.contains("text_config")) break;
      // These hold for the whole model, whatever its parts say.
      if (config.value("is_encoder_decoder", json()) == true || defaults.contains("is_encoder_decoder") ||
          defaults.contains("has_no_kv_cache")) {
        break;
      }
      json of_outer = defaults.value("text_config", json::object());
      const json model_type = of_outer.value("model_type", json());
      if (nested != nullptr) config = json(*nested);
      if (nested == nullptr || !config.contains("model_type")) config["model_type"] = model_type;
      defaults = defaults_of(config);
      if (config["model_type"] == model_type) defaults.update(of_outer);
      // Sizes that are not nested must be given: a bare outer config does not mean the language model's defaults.
      if (nested == nullptr) defaults.erase("num_hidden_layers");
    }
    flatten(given, config, "");
  }

  Setting find(Keys keys) const {
    bool is_null = false;
    for (const std::string_view key : keys) {
      const auto value = given.find(key);
      if (value != given.end() && !value->is_null()) return {key, &*value};
      is_null |= value != given.end();
    }
    for (const std::string_view key : keys) {
      const auto value = defaults.find(key);
      if (value == defaults.end()) continue;
      if (*value == kComputed) {
        throw std::runtime_error(fmt::format("it leaves out {}, and attnd does not know its family's default", key));
      }
      // A null turns a constant default off, as None does in Python.
      if (!is_null) return {key, &*value};
    }
    return {};
  }
};

ModelSettings::ModelSettings(const std::string& path) {
  json config = read_json(std::filesystem::is_directory(path) ? path + "/config.json" : path);
  if (!config.is_object()) throw std::runtime_error("it is not a JSON object");
  values_ = std::make_unique<Values>(std::move(config));
}

ModelSettings::~ModelSettings() = default;

std::vector<std::string> ModelSettings::keys() const {
  json all = values_->defaults;
  all.update(values_->given);
  std::vector<std::string> keys;
  for (const auto& [key, value] : all.items()) {
    if (is_set(value)) keys.push_back(key);
  }
  return keys;
}

bool ModelSettings::has(Keys keys) const {
  return std::ranges::any_of(keys, [&](std::string_view key) {
    const json& source = values_->given.contains(key) ? values_->given : values_->defaults;
    return source.contains(key) && is_set(source.at(key));
  });
}

bool ModelSettings::is_switch(std::string_view key) const {
  const json* value = values_->find({key}).value;
  return value != nullptr && value->is_boolean();
}

bool ModelSettings::equals(std::string_view key, uint32_t number) const {
  const json* value = values_->find({key}).value;
  const auto is_it = [&](const json& each) { return each == number; };
  return value != nullptr && !value->empty() && std::all_of(value->begin(), value->end(), is_it);
}

bool ModelSettings::is_on(std::string_view key) const {
  const Setting setting = values_->find({key});
  if (setting.value == nullptr) return false;
  if (!setting.value->is_boolean()) setting.reject("true or false");
  return setting.value->get<bool>();
}

std::optional<uint32_t> ModelSettings::count(Keys keys, uint32_t least) const {
  const Setting setting = values_->find(keys);
  if (setting.value == nullptr) return std::nullopt;
  if (!is_whole(*setting.value, least)) setting.reject(least == 0 ? "a whole number" : "a positive whole number");
  return setting.value->get<uint32_t>();
}

uint32_t ModelSettings::required_count(Keys keys) const {
  if (const auto number = count(keys)) return *number;
  throw std::runtime_error(fmt::format("it has no {}", *keys.begin()));
}

std::optional<std::string> ModelSettings::text(std::string_view key) const {
  const Setting setting = values_->find({key});
  if (setting.value == nullptr) return std::nullopt;
  if (!setting.value->is_string()) setting.reject("a string");
  return setting.value->get<std::string>();
}

std::optional<std::vector<std::string>> ModelSettings::texts(Keys keys) const {
  const Setting setting = values_->find(keys);
  if (setting.value == nullptr) return std::nullopt;
  const json& list = *setting.value;
  if (!list.is_array() || list.empty() || !std::all_of(list.begin(), list.end(), std::mem_fn(&json::is_string))) {
    setting.reject("a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

std::optional<std::vector<uint32_t>> ModelSettings::indices(Keys keys) const {
  const Setting setting = values_->find(keys);
  if (setting.value == nullptr) return std::nullopt;
  const json& list = *setting.value;
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const json& each) { return is_whole(each, 0); })) {
    setting.reject("a list of whole numbers");
  }
  return list.get<std::vector<uint32_t>>();
}

bool contains_any(std::string_view key, Keys parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return key.find(part) != std::string_view::npos; });
}

}  // namespace attnd::server
