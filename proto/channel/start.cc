#include "attnd/proto/channel/start.h"

#include <grpc/fork.h>
#include <grpc/grpc.h>
#include <grpcpp/version_info.h>
#include <openssl/crypto.h>

#include <cstdlib>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

#include "attnd/common/fork_guard.h"

namespace attnd::channel {
namespace {

// Later versions do their I/O in threads that grpc_prefork does not stop.
constexpr bool kCanRestart = GRPC_CPP_VERSION_MINOR <= 51;
constexpr const char* kForkSwitch = "GRPC_ENABLE_FORK_SUPPORT";

struct ForkGate {
  std::mutex entrance;  // held by a fork that waits, which new users would otherwise starve
  std::shared_mutex users;
};

ForkGate* gate = nullptr;  // null unless gRPC restarts
thread_local int locks_held = 0;

void before_fork() {
  gate->entrance.lock();
  gate->users.lock();
  grpc_prefork();
}

void in_parent() {
  grpc_postfork_parent();
  gate->users.unlock();
  gate->entrance.unlock();
}

void in_child() {
  grpc_postfork_child();
  gate = new ForkGate;
}

// gRPC reads the switch as it starts. It is not left set, since another copy of gRPC in the process would read it too.
void start_restartable() {
  const bool was_set = std::getenv(kForkSwitch) != nullptr;
  const std::string before = was_set ? std::getenv(kForkSwitch) : "";
  setenv(kForkSwitch, "1", 1);
  grpc_init();
  was_set ? setenv(kForkSwitch, before.c_str(), 1) : unsetenv(kForkSwitch);
  pthread_atfork(before_fork, in_parent, in_child);
}

}  // namespace

// It is never shut down, which would join a thread that may be polling for another 10 s. So its threads outlive `main`,
// and OpenSSL must not free what they use.
void start_grpc() {
  static const ForkGuard started = [] {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    gate != nullptr ? start_restartable() : grpc_init();
    return ForkGuard();
  }();
  if (started.is_inherited() && gate == nullptr) {
    throw std::runtime_error("gRPC was started before this process was forked: connect only after forking, or spawn");
  }
}

void restart_grpc_after_fork() {
  if (kCanRestart && gate == nullptr) gate = new ForkGate;
}

ForkLock::ForkLock() {
  if (gate == nullptr || locks_held++ > 0) return;
  const std::scoped_lock entering(gate->entrance);
  gate->users.lock_shared();
}

ForkLock::~ForkLock() {
  if (gate != nullptr && --locks_held == 0) gate->users.unlock_shared();
}

}  // namespace attnd::channel
