// The socket of --lane: each connection gets a lane, and a thread to serve it.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "attnd/proto/lane/posix.h"
#include "attnd/runtime/engine.h"
#include "attnd/server/flags.h"

namespace attnd::server {

class Lanes {
 public:
  // The path must have been claimed by an Address. Throws std::system_error.
  Lanes(Engine& engine, LaneFlags flags);
  // Answers the steps that were accepted, and closes the lanes.
  ~Lanes();

 private:
  struct Served {
    std::atomic<bool> is_over = false;
    std::jthread thread;
  };

  void accept_all(const std::stop_token& stop);
  void start(lane::FileDescriptor client);

  Engine& engine_;
  const Description description_;
  const LaneFlags flags_;
  lane::FileDescriptor listener_;
  std::list<Served> served_;
  std::jthread acceptor_;
};

}  // namespace attnd::server
