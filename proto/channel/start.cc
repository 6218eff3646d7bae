#include "attnd/proto/channel/start.h"

#include <openssl/crypto.h>

#include <stdexcept>

#include "attnd/common/fork_guard.h"
#include "attnd/proto/channel/after_fork.h"

namespace attnd::channel {

// It is never shut down, which would join a thread that may be polling for another 10 s. So its threads outlive `main`,
// and OpenSSL must not free what they use.
void start_grpc() {
  static const ForkGuard started = [] {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    init_grpc_for_forks();
    return ForkGuard();
  }();
  if (started.is_inherited() && !has_grpc_restarted()) {
    throw std::runtime_error("gRPC cannot be used in this forked process: fork before connecting, or spawn");
  }
}

}  // namespace attnd::channel
