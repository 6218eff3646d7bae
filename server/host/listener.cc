#include "attnd/server/host/listener.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <set>
#include <stdexcept>

#include "attnd/server/base/quote.h"
#include "attnd/server/host/host_limits.h"

namespace attnd::server {
namespace {

using lane::FileDescriptor;
using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

constexpr std::string_view kUnix = "unix:";
constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

[[noreturn]] void fail_with(int error) { throw std::runtime_error(std::strerror(error)); }

bool has_ipv6() { return FileDescriptor(socket(AF_INET6, kSocketType, 0)).get() >= 0 || errno != EAFNOSUPPORT; }

Addresses resolve(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0) throw std::runtime_error("it must be HOST:PORT or unix:PATH");
  std::string host = text.substr(0, colon);
  const std::string port = text.substr(colon + 1);
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), number);
  if (error != std::errc() || *end != '\0') throw std::runtime_error("the port must be from 0 to 65535");
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
    if (host == "::" && !has_ipv6()) host = "0.0.0.0";
  } else if (host.find(':') != std::string::npos) {
    throw std::runtime_error("it must be HOST:PORT or unix:PATH, with an IPv6 host in brackets");
  }

  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), port.c_str(), &hints, &found)) {
    throw std::runtime_error(gai_strerror(code));
  }
  return {found, freeaddrinfo};
}

in_port_t& port_of(sockaddr* address) {
  return address->sa_family == AF_INET ? reinterpret_cast<sockaddr_in*>(address)->sin_port
                                       : reinterpret_cast<sockaddr_in6*>(address)->sin6_port;
}

bool is_loopback(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

// Leaves the port that it got in `address`. Accepted sockets inherit the options.
bool try_to_listen(const FileDescriptor& socket, addrinfo& address) {
  const auto set = [&](int level, int option, int value) {
    return setsockopt(socket.get(), level, option, &value, sizeof value) == 0;
  };
  return socket.get() >= 0 && set(SOL_SOCKET, SO_REUSEADDR, 1) && set(IPPROTO_TCP, TCP_NODELAY, 1) &&
         (address.ai_family != AF_INET6 || set(IPPROTO_IPV6, IPV6_V6ONLY, 0)) &&
         bind(socket.get(), address.ai_addr, address.ai_addrlen) == 0 && listen(socket.get(), SOMAXCONN) == 0 &&
         getsockname(socket.get(), address.ai_addr, &address.ai_addrlen) == 0;
}

// The path may hold nothing, or a socket that nobody listens on, such as a killed daemon leaves.
void check_is_free(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    throw std::runtime_error(fmt::format("the path must have 1 to {} bytes", sizeof address.sun_path - 1));
  }
  // A client would dial another path.
  if (path.find_first_of("%?#") != std::string::npos) {
    throw std::runtime_error("gRPC reads the path as a URI, so it must have no %, ? or #");
  }
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) throw std::runtime_error("the path holds a file that is not a socket");
  path.copy(address.sun_path, path.size());
  const FileDescriptor probe(socket(AF_UNIX, kSocketType, 0));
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
    if (status.st_size > 0) throw std::runtime_error(fmt::format("{} is in the way of the lock file", quote(path)));
    if (status.st_nlink > 0) return file;  // else a daemon that was leaving deleted it after we opened it
  }
}

}  // namespace

Listener::Listener(const std::string& address, mode_t mode) try : address_(address) {
  address.starts_with(kUnix) ? listen_on_unix(address.substr(kUnix.size()), mode) : listen_on_tcp();
} catch (const std::runtime_error& error) {
  throw std::runtime_error(fmt::format("cannot listen on {}: {}", quote(address), error.what()));
}

Listener::~Listener() {
  if (path_.empty()) return;
  unlink(path_.c_str());
  unlink((path_ + ".lock").c_str());
}

// A name may stand for several addresses. One that this host lacks is left out, but not one that is taken: the two
// daemons would share the name's traffic.
void Listener::listen_on_tcp() {
  const Addresses found = resolve(address_);
  in_port_t port = port_of(found->ai_addr);
  std::set<std::string> tried;
  int cause = 0;
  for (addrinfo* each = found.get(); each != nullptr && cause != EADDRINUSE; each = each->ai_next) {
    if (!tried.emplace(reinterpret_cast<const char*>(each->ai_addr), each->ai_addrlen).second) continue;
    port_of(each->ai_addr) = port;
    FileDescriptor listening(socket(each->ai_family, kSocketType, 0));
    if (!try_to_listen(listening, *each)) {
      cause = errno;
      continue;
    }
    port = port_of(each->ai_addr);
    is_reachable_ |= !is_loopback(each->ai_addr);
    sockets_.push_back(std::move(listening));
  }
  if (sockets_.empty() || cause == EADDRINUSE) fail_with(cause);
  address_ = fmt::format("{}:{}", address_.substr(0, address_.rfind(':')), ntohs(port));
}

// Nobody can connect before `listen`, and so before the permissions are set.
void Listener::listen_on_unix(const std::string& path, mode_t mode) {
  check_is_free(path);
  lock_ = lock_file(path + ".lock");
  unlink(path.c_str());
  const sockaddr_un address = lane::unix_address(path);
  const int listening = sockets_.emplace_back(socket(AF_UNIX, kSocketType, 0)).get();
  if (bind(listening, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path.c_str(), mode) != 0 || listen(listening, SOMAXCONN) != 0) {
    fail_with(errno);
  }
  path_ = path;
}

std::jthread Listener::accept_all(std::function<void(FileDescriptor)> serve) {
  return std::jthread([this, serve = std::move(serve)](const std::stop_token& stop) {
    accept_until(stop, serve);
    sockets_.clear();
  });
}

void Listener::accept_until(const std::stop_token& stop, const std::function<void(FileDescriptor)>& serve) {
  const FileDescriptor stopped(eventfd(0, EFD_CLOEXEC));
  const std::stop_callback wake(stop, [&] {
    eventfd_write(stopped.get(), 1);
    let_in();
  });
  gate_.acquire();
  std::vector<pollfd> watched = {{stopped.get(), POLLIN}};
  for (const FileDescriptor& listening : sockets_) watched.push_back({listening.get(), POLLIN});

  bool is_stalled = false;
  while (poll(watched.data(), watched.size(), -1), !stop.stop_requested()) {
    for (const FileDescriptor& listening : sockets_) {
      FileDescriptor connection(accept4(listening.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (connection.get() < 0) {
        if (errno == EAGAIN || errno == ECONNABORTED) continue;
        const std::system_error error(errno, std::generic_category());
        if (!std::exchange(is_stalled, true))
          spdlog::warn("connections to {} must wait: {}", address_, cause_of(error));
        std::this_thread::sleep_for(std::chrono::milliseconds(100));  // a lack of descriptors takes time to pass
        continue;
      }
      is_stalled = false;
      try {
        serve(std::move(connection));
      } catch (const std::exception& error) {
        spdlog::warn("a connection to {} was not served: {}", address_, cause_of(error));
      }
    }
  }
}

}  // namespace attnd::server
