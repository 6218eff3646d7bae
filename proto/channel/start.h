// gRPC's life in a process: its start, and its way through a fork().
#pragma once

namespace attnd::channel {

// Starts gRPC, for the rest of the process's life. To be called, any number of times, before it or OpenSSL is used.
// Throws std::runtime_error in a child that has inherited a gRPC which it cannot use.
void start_grpc();

// Has fork() stop gRPC's threads first, and give the child a gRPC of its own. To be called before `start_grpc`, by a
// program that uses this copy of gRPC only within a ForkLock.
void restart_grpc_after_fork();

// Keeps fork() waiting, so it must not be held for long. A thread may hold several.
class ForkLock {
 public:
  ForkLock();
  ForkLock(const ForkLock&) = delete;
  ForkLock& operator=(const ForkLock&) = delete;
  ~ForkLock();
};

}  // namespace attnd::channel
