// The files of a token and of TLS. gRPC does not say what is wrong with one, so these check them first.
// Each throws std::runtime_error, which names the file and the cause, and quotes none of its contents.
#pragma once

#include <string>

namespace attnd::channel {

inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr std::string_view kBearer = "Bearer ";

// One word of printable ASCII. White space around it, and a byte-order mark, are not part of it.
std::string read_token(const std::string& path);

// One or more, in PEM.
std::string read_certificates(const std::string& path);

// In PEM, not encrypted, and that of the first of `certificates`.
std::string read_private_key(const std::string& path, const std::string& certificates);

}  // namespace attnd::channel
