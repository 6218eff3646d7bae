#include "attnd/bench/daemon/daemon.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "attnd/proto/lane/posix.h"

namespace attnd::bench {
namespace {

using lane::require;

constexpr std::chrono::seconds kStartTimeout(30);
constexpr std::string_view kListening = "listening on ";

pid_t spawn(std::vector<std::string> command, int output) {
  require(access(command[0].c_str(), X_OK) == 0, "run " + command[0]);
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  const pid_t pid = fork();
  require(pid >= 0, "start " + command[0]);
  if (pid != 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  execv(arguments[0], arguments.data());
  _exit(1);
}

}  // namespace

Daemon::Daemon(const std::string& name, std::vector<std::string> flags) : log_(std::tmpfile(), std::fclose) {
  require(log_ != nullptr, "make a file for the daemon's log");
  const std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  require(mkdtemp(folder_.data()) != nullptr, "make a folder for the daemon's socket");
  flags.insert(flags.begin(), {program, "--listen=127.0.0.1:0", "--lane=" + lane_path()});
  pid_ = spawn(std::move(flags), fileno(log_.get()));

  const auto deadline = std::chrono::steady_clock::now() + kStartTimeout;
  std::string line;
  while ((line = last_log_line()).find(kListening) == std::string::npos) {
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) {
      rmdir(folder_.c_str());
      throw std::runtime_error(name + " did not start: " + last_log_line());
    }
    if (std::chrono::steady_clock::now() > deadline) {
      stop();
      throw std::runtime_error(name + " is not listening: " + line);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  address_ = line.substr(line.find(kListening) + kListening.size());
}

uint64_t Daemon::peak_resident_bytes() const {
  // Some sandboxed kernels keep no peak. The present size is then the best there is.
  uint64_t peak = 0;
  std::ifstream status("/proc/" + std::to_string(pid_) + "/status");
  for (std::string word; status >> word;) {
    if (uint64_t kibibytes = 0; (word == "VmHWM:" || word == "VmRSS:") && status >> kibibytes) {
      peak = std::max(peak, kibibytes << 10);
    }
  }
  return peak;
}

std::string Daemon::last_log_line() const {
  std::ifstream log("/proc/self/fd/" + std::to_string(fileno(log_.get())));
  std::string last = "it logged nothing";
  for (std::string line; std::getline(log, line) && !log.eof();) last = line;
  return last;
}

void Daemon::stop() const {
  kill(pid_, SIGTERM);
  waitpid(pid_, nullptr, 0);
  rmdir(folder_.c_str());
}

}  // namespace attnd::bench
