// Lets the child of a fork() use gRPC, as Python programs expect, though its parent has.
#pragma once

namespace attnd::channel {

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

// For `start_grpc`: grpc_init, with the above if it was asked for; and in a child, whether that has worked.
void init_grpc_for_forks();
bool has_grpc_restarted();

}  // namespace attnd::channel
