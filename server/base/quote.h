#pragma once

#include <string>
#include <string_view>

namespace attnd::server {

// In both, bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);
// For people: whatever is not printable is escaped.
std::string quote(std::string_view text);

}  // namespace attnd::server
