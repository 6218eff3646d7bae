#include "attnd/proto/channel/start.h"

#include <grpc/grpc.h>
#include <openssl/crypto.h>

#include <mutex>

namespace attnd::channel {

// It is never shut down, which would join a thread that may be polling for another 10 s. So its threads outlive `main`,
// and OpenSSL must not free what they use.
void start_grpc() {
  static std::once_flag started;
  std::call_once(started, [] {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    grpc_init();
  });
}

}  // namespace attnd::channel
