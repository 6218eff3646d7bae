#include "attnd/proto/channel/start.h"

#include <fcntl.h>
#include <grpc/fork.h>
#include <grpc/grpc.h>
#include <grpcpp/version_info.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <vector>

#include "attnd/common/fork_guard.h"

// gRPC 1.51, which Debian and Ubuntu have, exports this class and installs no header for it. Later versions do their
// I/O in threads that grpc_prefork does not stop, so a child cannot use them.
#define ATTND_GRPC_RESTARTS (GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR == 51)
namespace grpc_core {
class Fork {
 public:
  using Reset = void (*)();
  static void Enable(bool enable);
  static Reset GetResetChildPollingEngineFunc();
  static void SetResetChildPollingEngineFunc(Reset reset);
};
}  // namespace grpc_core

namespace attnd::channel {
namespace {

struct ForkGate {
  std::mutex entrance;  // held by a fork that waits, which new users would otherwise starve
  std::shared_mutex users;
};

ForkGate* gate = nullptr;  // null unless gRPC restarts
bool is_usable = true;     // in a child, if it does
thread_local int locks_held = 0;

#if ATTND_GRPC_RESTARTS
// gRPC keeps only one of these, and its first channel replaces that of the poller in use with an idle one's.
grpc_core::Fork::Reset reset_poller = nullptr;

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

std::vector<int> open_sockets() {
  std::vector<int> sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (entry.is_socket(ignored)) sockets.push_back(std::stoi(entry.path().filename()));
  }
  return sockets;
}

// gRPC closes the parent's sockets, but its timers still write to their descriptors. So those must never be reused.
void in_child() {
  const std::vector<int> inherited = open_sockets();
  is_usable = false;  // unless gRPC goes through with it, which it does not if one of its own threads was busy
  grpc_core::Fork::SetResetChildPollingEngineFunc([] {
    reset_poller();
    is_usable = true;
  });
  grpc_postfork_child();
  for (const int descriptor : inherited) {
    if (fcntl(descriptor, F_GETFD) >= 0) continue;
    const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing == descriptor) continue;
    dup3(nothing, descriptor, O_CLOEXEC);
    close(nothing);
  }
  gate = new ForkGate;
}

void start_restartable() {
  grpc_core::Fork::Enable(true);
  grpc_init();
  reset_poller = grpc_core::Fork::GetResetChildPollingEngineFunc();
  pthread_atfork(before_fork, in_parent, in_child);
}
#else
void start_restartable() {}
#endif

}  // namespace

// It is never shut down, which would join a thread that may be polling for another 10 s. So its threads outlive `main`,
// and OpenSSL must not free what they use.
void start_grpc() {
  static const ForkGuard started = [] {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    gate != nullptr ? start_restartable() : grpc_init();
    return ForkGuard();
  }();
  if (started.is_inherited() && (gate == nullptr || !is_usable)) {
    throw std::runtime_error("gRPC cannot be used in this forked process: fork before connecting, or spawn");
  }
}

void restart_grpc_after_fork() {
  if (ATTND_GRPC_RESTARTS && gate == nullptr) gate = new ForkGate;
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
