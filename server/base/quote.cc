#include "attnd/server/base/quote.h"

#include <spdlog/fmt/fmt.h>

#include <nlohmann/json.hpp>

namespace attnd::server {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The text goes through JSON first: `{:?}`, as Debian's spdlog has it, aborts on a cut UTF-8 sequence.
std::string quote(std::string_view text) {
  return fmt::format("{:?}", nlohmann::json::parse(json_string(text)).get<std::string>());
}

}  // namespace attnd::server
