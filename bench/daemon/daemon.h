#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

namespace attnd::bench {

// The attnd or attnd-echo that lies beside this program, on a free loopback port. It ends with this object, or with
// this process.
class Daemon {
 public:
  // Returns once the daemon listens. Throws std::runtime_error, with the daemon's own words, if it does not start.
  Daemon(const std::string& name, std::vector<std::string> flags);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon() { stop(); }

  const std::string& address() const { return address_; }
  std::string lane_path() const { return folder_ + "/lane"; }
  uint64_t peak_resident_bytes() const;

 private:
  std::string last_log_line() const;
  void stop() const;

  std::string folder_ = "/tmp/attnd-bench.XXXXXX";  // TMPDIR may be too long for a socket's path
  std::string address_;
  std::unique_ptr<FILE, int (*)(FILE*)> log_;
  pid_t pid_ = 0;
};

}  // namespace attnd::bench
