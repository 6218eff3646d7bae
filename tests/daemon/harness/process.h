// The programs under test, as child processes.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "attnd/proto/lane/posix.h"

namespace attnd::testing {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second);

// Polls for up to 30 s. Returns whether the condition came true.
bool eventually(const std::function<bool()>& condition);

std::string setting(const char* variable, const std::string& otherwise);

std::string read_file(const std::string& path);

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  std::string path(const std::string& name = "") const { return root_ / name; }
  // Returns the file's path.
  std::string write(const std::string& name, const std::string& contents) const;

 private:
  std::filesystem::path root_;
};

struct Finished {
  int code;  // minus the signal, if one ended it
  std::string out;
  std::string err;
};

// Runs a program that lies beside the test's own, unless its path is absolute. It is killed when this goes, or when the
// thread that started it ends.
class Process {
 public:
  // `environment` is NAME=VALUE words, which override the test's own.
  Process(const std::string& program, const Words& arguments, Words environment = {});
  ~Process();

  pid_t pid() const { return pid_; }
  void signal(int number) const;
  bool running();
  // Throws if the process does not end.
  Finished wait();
  std::string err() const { return read_file(folder_.path("err")); }

 private:
  TempFolder folder_;
  pid_t pid_;
  std::optional<int> code_;
};

// A connection on which nothing is sent or read, to unix:PATH or 127.0.0.1:PORT.
lane::FileDescriptor connect_to(const std::string& address);

// Checks that the program failed with `code`, and wrote exactly one line, which has `cause` in it.
void check_fails(const Finished& finished, int code, const std::string& cause);

// Those of a small daemon on the backend under test, on a free port. Flags added behind them override them.
Words daemon_flags();

// The environment's ATTND_TEST_DAEMON, if it is set, stands in for the attnd beside the test.
class Daemon : public Process {
 public:
  // Returns once it listens.
  explicit Daemon(const Words& flags = {}, const Words& environment = {});
  const std::string& address() const { return address_; }

 private:
  std::string address_;
};

// For the tests that need no flags of their own. Each leaves it with all of its pages free.
Daemon& shared_daemon();

// For flags that a daemon does not start with.
Finished try_to_start(const Words& flags);

// The shape that `daemon_flags` gives.
constexpr uint32_t kLayers = 2;
constexpr uint32_t kKvHeads = 2;
constexpr uint32_t kHeadDim = 64;
constexpr uint32_t kPageSize = 16;
constexpr uint32_t kSchedulerPages = 8;
constexpr uint32_t kFreePages = 120;
constexpr uint32_t kMostRows = 32;
constexpr uint32_t kMessageBytes = 1U << 20;

}  // namespace attnd::testing
