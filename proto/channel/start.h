#pragma once

namespace attnd::channel {

// Starts gRPC, for the rest of the process's life. To be called, any number of times, before it or OpenSSL is used.
// Throws std::runtime_error in a child that has inherited a gRPC which it cannot use.
void start_grpc();

}  // namespace attnd::channel
