// The socket of --lane: each connection gets a lane, and a thread to serve it.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "attnd/server/admission/admission.h"
#include "attnd/server/config/flags.h"
#include "attnd/server/host/listener.h"

namespace attnd::server {

class Lanes {
 public:
  Lanes(Listener& listener, Admission& admission, LaneFlags flags);
  // Answers the steps that were accepted, and closes the lanes.
  ~Lanes();

 private:
  struct Served {
    std::atomic<bool> is_over = false;
    std::jthread thread;
  };

  void start(lane::FileDescriptor client);

  Admission& admission_;
  const LaneFlags flags_;
  std::list<Served> served_;
  std::jthread acceptor_;
};

}  // namespace attnd::server
