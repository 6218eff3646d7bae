// Save and Restore: the bytes of a saved cache, on their way between the engine and a client.
//
// A transfer holds pages, and buffers that the memory budget does not count. So only a few run at once, and one whose
// client does not keep up is cancelled.
#pragma once

#include <chrono>
#include <semaphore>

#include "attnd/server/admission/admission.h"
#include "attnd/server/rpc/call.h"

namespace attnd::server {

class Transfers {
 public:
  static constexpr int kMost = 2;
  static constexpr uint64_t kLeastBytesASecond = 1 << 20;

  // A client may fall behind that rate by as much as `patience`.
  Transfers(Admission& admission, std::chrono::milliseconds patience) : admission_(admission), patience_(patience) {}

  void save(Call& call);
  void restore(Call& call);

 private:
  class Transfer;

  Admission& admission_;
  const std::chrono::milliseconds patience_;
  std::counting_semaphore<kMost> slots_{kMost};
};

}  // namespace attnd::server
