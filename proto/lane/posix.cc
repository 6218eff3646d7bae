#include "attnd/proto/lane/posix.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace attnd::lane {
namespace {

// A Welcome, and room for one descriptor.
struct Envelope {
  Welcome welcome{};
  iovec part{&welcome, sizeof welcome};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

void require(bool succeeded, const std::string& action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "cannot " + action);
}

sockaddr_un unix_address(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  errno = path.empty() ? ENOENT : ENAMETOOLONG;
  require(!path.empty() && path.size() < sizeof address.sun_path, "use the socket's path");
  path.copy(address.sun_path, path.size());
  return address;
}

Mapping::Mapping(const FileDescriptor& memory, uint64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  require(data != MAP_FAILED, "map the lane");
  bytes_ = {static_cast<std::byte*>(data), bytes};
}

Mapping::~Mapping() { munmap(bytes_.data(), bytes_.size()); }

void send_welcome(const FileDescriptor& socket, uint64_t bytes, const FileDescriptor& memory) {
  Envelope envelope{.welcome = {kVersion, bytes}};
  if (const int fd = memory.get(); fd >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
    *rights = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  } else {
    envelope.message.msg_controllen = 0;
  }
  require(sendmsg(socket.get(), &envelope.message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof(Welcome), "send the lane");
}

std::pair<FileDescriptor, uint64_t> receive_welcome(const FileDescriptor& socket) {
  Envelope envelope;
  const ssize_t received = recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC);
  if (received < 0 && errno == EAGAIN) errno = ETIMEDOUT;
  require(received >= 0, "receive the lane");
  int fd = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message)) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  FileDescriptor memory(fd);
  errno = received == 0 ? ECONNRESET : EPROTO;
  require(received == sizeof(Welcome) && envelope.welcome.version == kVersion, "take that socket for attnd's --lane");
  return {std::move(memory), envelope.welcome.bytes};
}

}  // namespace attnd::lane
