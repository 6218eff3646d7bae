#include "attnd/server/quote.h"

#include <nlohmann/json.hpp>

namespace attnd::server {

std::string quote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace attnd::server
