// The connections that have been handed to gRPC: how many there are, what they receive, and which are stuck.
//
// gRPC does not say when it closes one. So each is known by its descriptor and its inode, and is open for as long as
// the two go together.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "attnd/proto/lane/posix.h"
#include "attnd/server/net/capacity.h"
#include "attnd/server/net/upload_limit.h"
#include "attnd/server/telemetry/metrics.h"

namespace attnd::server {

class Connections {
 public:
  Connections(Cap most, std::chrono::milliseconds peer_timeout, UploadLimit& uploads, Metrics& metrics);

  // False if there are too many already.
  bool add(const lane::FileDescriptor& socket);

 private:
  struct Connection {
    ino_t inode;
    SocketReads reads;
    int unsent_bytes = 0;
    std::chrono::milliseconds stuck_for{};
  };

  size_t count_open();
  Received take_received();
  std::vector<lane::FileDescriptor> find_stuck();
  bool seems_stuck(const lane::FileDescriptor& socket, Connection& connection) const;
  void close_if_still_full(const std::vector<lane::FileDescriptor>& sockets);

  const Cap most_;
  const std::chrono::milliseconds peer_timeout_;
  Metrics& metrics_;

  std::mutex mutex_;
  bool has_warned_ = false;
  std::map<int, Connection> connections_;  // by descriptor
  std::jthread meter_;
  std::jthread watcher_;
};

}  // namespace attnd::server
