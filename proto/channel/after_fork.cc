#include "attnd/proto/channel/after_fork.h"

#include <fcntl.h>
#include <grpc/fork.h>
#include <grpc/grpc.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/version_info.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <vector>

// gRPC 1.51, which Debian and Ubuntu have, exports this class and installs no header for it. Later versions do their
// I/O in threads that grpc_prefork does not stop, so a child cannot use them.
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR == 51
#define ATTND_GRPC_RESTARTS
namespace grpc_core {
class Fork {
 public:
  using Reset = void (*)();
  static void Enable(bool enable);
  static Reset GetResetChildPollingEngineFunc();
  static void SetResetChildPollingEngineFunc(Reset reset);
};
}  // namespace grpc_core
#endif

namespace attnd::channel {
namespace {

struct ForkGate {
  std::mutex entrance;  // held by a fork that waits, which new users would otherwise starve
  std::shared_mutex users;
  std::shared_ptr<grpc::Channel> wake_up;
};

ForkGate* gate = nullptr;  // null unless gRPC restarts
thread_local int locks_held = 0;
bool is_usable = true;

#ifdef ATTND_GRPC_RESTARTS
constexpr int kStuckMilliseconds = 200;

// gRPC keeps only one of these, and its first channel replaces that of the poller in use with an idle one's.
grpc_core::Fork::Reset reset_poller = nullptr;
bool has_stopped = false;  // for the fork in progress

std::vector<int> open_sockets() {
  std::vector<int> sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (entry.is_socket(ignored)) sockets.push_back(std::stoi(entry.path().filename()));
  }
  return sockets;
}

bool is_stuck(int socket) {
  int unsent = 0;
  pollfd room{socket, POLLOUT};
  return ioctl(socket, SIOCOUTQ, &unsent) == 0 && unsent > 0 && poll(&room, 1, kStuckMilliseconds) == 0;
}

// A write that finds its socket full starts a thread that polls, and that grpc_prefork waits for. It polls until the
// write is over, and then until any event or for 10 s. So a new socket, which is such an event, is given to it.
void stop_threads() {
  int ends[2];
  has_stopped = is_usable && std::ranges::none_of(open_sockets(), is_stuck) &&
                socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0;
  if (!has_stopped) return;
  gate->wake_up = grpc::CreateInsecureChannelFromFd("fork", ends[0]);
  close(ends[1]);
  grpc_prefork();
}

void before_fork() {
  gate->entrance.lock();
  gate->users.lock();
  stop_threads();
}

void in_parent() {
  if (has_stopped) grpc_postfork_parent();
  gate->wake_up.reset();
  gate->users.unlock();
  gate->entrance.unlock();
}

// gRPC closes the parent's sockets, but its timers still write to their descriptors. So those must never be reused.
void in_child() {
  gate = new ForkGate;
  is_usable = false;  // unless gRPC goes through with it, which it does not if one of its own threads was busy
  if (!has_stopped) return;
  grpc_core::Fork::SetResetChildPollingEngineFunc([] {
    reset_poller();
    is_usable = true;
  });
  const std::vector<int> inherited = open_sockets();
  grpc_postfork_child();
  for (const int descriptor : inherited) {
    if (fcntl(descriptor, F_GETFD) >= 0) continue;
    const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing == descriptor) continue;
    dup3(nothing, descriptor, O_CLOEXEC);
    close(nothing);
  }
}
#endif

}  // namespace

#ifdef ATTND_GRPC_RESTARTS
void restart_grpc_after_fork() { gate = new ForkGate; }

void init_grpc_for_forks() {
  if (gate == nullptr) return grpc_init();
  grpc_core::Fork::Enable(true);
  grpc_init();
  reset_poller = grpc_core::Fork::GetResetChildPollingEngineFunc();
  pthread_atfork(before_fork, in_parent, in_child);
}
#else
void restart_grpc_after_fork() {}

void init_grpc_for_forks() { grpc_init(); }
#endif

bool has_grpc_restarted() { return gate != nullptr && is_usable; }

ForkLock::ForkLock() {
  if (gate == nullptr || locks_held++ > 0) return;
  const std::scoped_lock entering(gate->entrance);
  gate->users.lock_shared();
}

ForkLock::~ForkLock() {
  if (gate != nullptr && --locks_held == 0) gate->users.unlock_shared();
}

}  // namespace attnd::channel
