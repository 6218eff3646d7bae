#pragma once

#include <string_view>

namespace attnd::channel {

// Sends what gRPC and protobuf would write to stderr to `log` instead. To be called once, before either is used.
void divert_grpc_log(void (*log)(std::string_view line));

}  // namespace attnd::channel
