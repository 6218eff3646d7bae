// The threads that gRPC starts, one for each call in progress.
#pragma once

#include <grpcpp/resource_quota.h>

#include <cstdint>
#include <memory>
#include <thread>

namespace attnd::server {

// Once in a process, before its server is built. While `most` calls have a thread, gRPC turns others away.
void limit_call_threads(std::unique_ptr<grpc::ResourceQuota> quota, uint64_t most);

// gRPC does not say why it could not start a thread. Until it is destroyed, this logs the limit that stops them.
std::jthread watch_thread_limit();

}  // namespace attnd::server
