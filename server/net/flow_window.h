// What a client may send ahead of what the daemon has read. Left to itself, gRPC lets it grow to many MiB a call.
#pragma once

#include <grpcpp/server_builder.h>

namespace attnd::server {

// Holds it at 512 KiB, for each call and for each connection. Under gRPC 1.51 that goes for the whole process.
void fix_flow_window(grpc::ServerBuilder& builder);

}  // namespace attnd::server
