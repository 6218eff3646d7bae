#include "attnd/server/address.h"

#include <fcntl.h>
#include <netdb.h>
#include <spdlog/fmt/fmt.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string_view>

namespace attnd::server {
namespace {

using lane::FileDescriptor;

constexpr std::string_view kUnix = "unix:";

[[noreturn]] void fail_with(int error) { throw std::runtime_error(std::strerror(error)); }

// A name may stand for several addresses. gRPC is content with any one of them, which would let a second daemon
// take the rest.
void try_tcp(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0) throw std::runtime_error("it must be HOST:PORT or unix:PATH");
  std::string host = text.substr(0, colon);
  const std::string port = text.substr(colon + 1);
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), number);
  if (error != std::errc() || *end != '\0') throw std::runtime_error("the port must be from 0 to 65535");
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string::npos) {
    throw std::runtime_error("it must be HOST:PORT or unix:PATH, with an IPv6 host in brackets");
  }

  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), port.c_str(), &hints, &found)) {
    throw std::runtime_error(gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  bool any = false;
  int cause = 0;
  for (const addrinfo* each = found; each != nullptr && cause != EADDRINUSE; each = each->ai_next) {
    const FileDescriptor probe(socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;  // as gRPC does, so that an earlier daemon's closing connections do not count
    if (probe.get() >= 0 && setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(probe.get(), each->ai_addr, each->ai_addrlen) == 0) {
      any = true;
    } else {
      cause = errno;
    }
  }
  if (!any || cause == EADDRINUSE) fail_with(cause);
}

// The path may hold nothing, or a socket that nobody listens on, such as a killed daemon leaves.
void try_unix(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    throw std::runtime_error(fmt::format("the path must have 1 to {} bytes", sizeof address.sun_path - 1));
  }
  // gRPC would bind or dial another path than the one that is checked and locked here.
  if (path.find_first_of("%?#") != std::string::npos) {
    throw std::runtime_error("gRPC reads the path as a URI, so it must have no %, ? or #");
  }
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) throw std::runtime_error("the path holds a file that is not a socket");
  path.copy(address.sun_path, path.size());
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int error = connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 ? 0 : errno;
  if (error != ECONNREFUSED) fail_with(error == 0 || error == EAGAIN ? EADDRINUSE : error);
}

FileDescriptor lock_file(const std::string& path) {
  while (true) {
    FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
    if (file.get() < 0) fail_with(errno);
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) fail_with(errno == EWOULDBLOCK ? EADDRINUSE : errno);
    struct stat status {};
    if (fstat(file.get(), &status) != 0) fail_with(errno);
    if (status.st_size > 0) throw std::runtime_error(fmt::format("{:?} is in the way of the lock file", path));
    if (status.st_nlink > 0) return file;  // else a daemon that was leaving deleted it after we opened it
  }
}

}  // namespace

Address::Address(std::string text) : text_(std::move(text)) {
  try {
    if (!text_.starts_with(kUnix)) {
      try_tcp(text_);
      return;
    }
    const std::string path = text_.substr(kUnix.size());
    try_unix(path);
    lock_path_ = path + ".lock";
    lock_ = lock_file(lock_path_);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("cannot listen on {:?}: {}", text_, error.what()));
  }
}

Address::~Address() {
  if (!lock_path_.empty()) unlink(lock_path_.c_str());
}

std::string Address::bound_to(int port) const {
  return text_.starts_with(kUnix) ? text_ : fmt::format("{}:{}", text_.substr(0, text_.rfind(':')), port);
}

}  // namespace attnd::server
