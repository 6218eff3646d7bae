#include "attnd/tests/daemon/harness/process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "attnd/tests/support/testing.h"

namespace attnd::testing {

using namespace std::chrono_literals;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(2ms);
  }
  return true;
}

std::string setting(const char* variable, const std::string& otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

std::string read_file(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "attnd-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  root_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

std::string TempFolder::write(const std::string& name, const std::string& contents) const {
  std::ofstream(path(name), std::ios::binary) << contents;
  return path(name);
}

Process::Process(const std::string& program, const Words& arguments, Words environment) {
  Words words = Words{std::filesystem::read_symlink("/proc/self/exe").replace_filename(program)} + arguments;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const auto pointers = [](Words& list) {
    std::vector<char*> result(list.size() + 1);
    std::ranges::transform(list, result.begin(), [](std::string& word) { return word.data(); });
    return result;
  };
  const std::vector<char*> argv = pointers(words);
  const std::vector<char*> envp = pointers(environment);
  const std::string out = folder_.write("out", "");
  const std::string err = folder_.write("err", "");

  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot start " + program);
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(open(out.c_str(), O_WRONLY), STDOUT_FILENO);
  dup2(open(err.c_str(), O_WRONLY), STDERR_FILENO);
  execve(argv[0], argv.data(), envp.data());
  _exit(127);
}

Process::~Process() {
  signal(SIGKILL);
  if (!code_) waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) const {
  if (code_) return;
  kill(pid_, number);
  // Its threads run on for a moment after that signal.
  if (siginfo_t change; number == SIGSTOP) waitid(P_PID, pid_, &change, WSTOPPED | WEXITED | WNOWAIT);
}

bool Process::running() {
  if (int status = 0; !code_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    code_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return !code_;
}

Finished Process::wait() {
  eventually([&] { return !running(); });
  if (!code_) throw std::runtime_error("the process did not end; it wrote: " + err());
  return {*code_, read_file(folder_.path("out")), err()};
}

lane::FileDescriptor connect_to(const std::string& address) {
  const auto connected = [&](const auto& to, int family) {
    lane::FileDescriptor made(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    lane::require(connect(made.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0, "connect to " + address);
    return made;
  };
  const std::string rest = address.substr(address.find(':') + 1);
  if (address.starts_with("unix:")) return connected(lane::unix_address(rest), AF_UNIX);
  return connected(sockaddr_in{AF_INET, htons(std::stoi(rest)), {htonl(INADDR_LOOPBACK)}}, AF_INET);
}

void check_fails(const Finished& finished, int code, const std::string& cause) {
  INFO(finished.err);
  CHECK(finished.code == code);
  CHECK(std::ranges::count(finished.err, '\n') == 1);
  CHECK_THAT(finished.err, ContainsSubstring(cause));
}

Words daemon_flags() {
  Words flags = {"--backend", backend_name(), "--listen", "127.0.0.1:0", "--test-poison"};
  if (!looks_ahead_by_default()) flags.emplace_back("--look-ahead=off");
  for (const auto& [flag, value] : {std::pair("--layers", kLayers),
                                    {"--kv-heads", kKvHeads},
                                    {"--head-dim", kHeadDim},
                                    {"--page-size", kPageSize},
                                    {"--pages", kSchedulerPages + kFreePages},
                                    {"--scheduler-pages", kSchedulerPages},
                                    {"--max-rows", kMostRows},
                                    {"--max-message-bytes", kMessageBytes}}) {
    flags = flags + Words{flag, std::to_string(value)};
  }
  return flags;
}

Daemon::Daemon(const Words& flags, const Words& environment)
    : Process(setting("ATTND_TEST_DAEMON", "attnd"), daemon_flags() + flags, environment) {
  const std::string marker = "listening on ";
  eventually([&] {
    const std::string log = err();
    const size_t at = log.find(marker);
    if (at != std::string::npos && log.ends_with('\n')) {
      address_ = log.substr(0, log.find_first_of("\"\n", at)).substr(at + marker.size());
    }
    return !address_.empty() || !running();
  });
  if (address_.empty()) throw std::runtime_error("the daemon did not start; it wrote: " + err());
}

Daemon& shared_daemon() {
  static Daemon daemon;
  return daemon;
}

Finished try_to_start(const Words& flags) { return Process("attnd", daemon_flags() + flags).wait(); }

}  // namespace attnd::testing
