#include "attnd/server/host/host_limits.h"

#include <malloc.h>
#include <pthread.h>
#include <spdlog/fmt/fmt.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <tuple>

namespace attnd::server {
namespace {

// For gRPC's own start, the listeners, and the engine's thread.
constexpr uint64_t kFilesToStart = 12;
constexpr uint64_t kThreadsToStart = 8;
constexpr uint64_t kBytesToStart = 64 << 20;

// The usual 1,024 are fewer than --max-connections needs.
void raise_file_limit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// Left to itself, glibc sets aside 8 MiB for each thread's stack, and 64 MiB for each of eight heaps a core.
void save_address_space(uint64_t room_bytes) {
  constexpr uint64_t kBytesForEachHeap = uint64_t{4} << 30;
  mallopt(M_ARENA_MAX, static_cast<int>(std::clamp<uint64_t>(room_bytes / kBytesForEachHeap, 1, 64)));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kSmallStackBytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// gRPC aborts when malloc fails. Any other abort stays one.
void explain_aborts(const std::string& limit) {
  static const std::string line = "attnd: out of memory under " + limit + "\n";
  struct sigaction action {};
  action.sa_flags = SA_RESETHAND | SA_NODEFER;
  action.sa_handler = [](int signal) {
    if (errno != ENOMEM) return void(raise(signal));
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
    std::_Exit(EXIT_FAILURE);
  };
  sigaction(SIGABRT, &action, nullptr);
}

}  // namespace

void prepare_for_host_limits() {
  raise_file_limit();
  take_from(cpu::file_room(), kFilesToStart);
  take_from(cpu::thread_room(), kThreadsToStart);
  const cpu::Room addresses = take_from(cpu::address_room(), kBytesToStart);
  if (addresses.limit.empty()) return;
  save_address_space(addresses.left);
  explain_aborts(addresses.limit);
}

cpu::Room take_from(cpu::Room room, uint64_t needed) {
  if (room.left < needed) throw std::runtime_error(room.limit + " leaves too little to start");
  room.left -= needed;
  return room;
}

std::string cause_of(const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  const auto is = [&](std::errc code) { return system != nullptr && system->code() == code; };
  std::string limit;
  if (is(std::errc::resource_unavailable_try_again)) {
    limit = cpu::limit_on_threads();
  } else if (is(std::errc::too_many_files_open)) {
    limit = cpu::file_room().limit;
  } else if (is(std::errc::not_enough_memory) || dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    limit = cpu::address_room().limit;
  }
  return limit.empty() ? error.what() : fmt::format("{}, under {}", error.what(), limit);
}

}  // namespace attnd::server
