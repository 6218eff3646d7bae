#pragma once

#include <string>
#include <string_view>

namespace attnd::server {

// Any bytes as a JSON string. fmt's `{:?}`, as Debian's spdlog has it, aborts on a cut UTF-8 sequence.
std::string quote(std::string_view text);

}  // namespace attnd::server
