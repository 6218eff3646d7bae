#include "attnd/kernels/cpu/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <sstream>
#include <system_error>
#include <thread>
#include <vector>

namespace attnd::cpu {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kStackBytes = 8 << 20;  // the usual size
// The threads that may end between a failure to start one and the look at the limits.
constexpr uint64_t kFewThreads = 64;

// From a file of "name: value" lines.
std::optional<std::string> field(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return std::nullopt;
}

// Where there is no limit, a cgroup's file says "max", which is no number, or -1, which reads as the largest.
std::optional<uint64_t> number_in(const fs::path& path) {
  uint64_t number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

bool is_listed(const std::string& word, const std::string& list) {
  return ("," + list + ",").find("," + word + ",") != std::string::npos;
}

// This process's group in the v1 hierarchy of `controller`, or with "" in the v2 hierarchy.
fs::path own_group(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, list, group; getline(getline(getline(file, id, ':'), list, ':'), group);) {
    if (is_listed(controller, list)) return group;
  }
  return {};
}

// The folders of this process's groups and of those above them, as far up as is mounted.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string unused, top, place, type, options;
    std::istringstream(line) >> unused >> unused >> unused >> top >> place;
    std::istringstream(line.substr(line.find(" - ") + 3)) >> type >> unused >> options;
    if (type != "cgroup2" && (type != "cgroup" || !is_listed(controller, options))) continue;
    const fs::path below = own_group(root, type == "cgroup2" ? "" : controller).lexically_relative(top);
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(place).relative_path());
    if (below == ".") continue;
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

std::optional<uint64_t> soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? std::nullopt : std::optional(limit.rlim_cur);
}

Room room_under(uint64_t most, uint64_t used, const std::string& amount) {
  return {most - std::min(most, used), "the limit of " + amount};
}

uint64_t threads_of_user() {
  uint64_t threads = 0;
  std::error_code ignored;
  for (const fs::path& process : fs::directory_iterator("/proc", ignored)) {
    if (process.filename().string().find_first_not_of("0123456789") != std::string::npos) continue;
    if (std::stoll(field(process / "status", "Uid").value_or("-1")) != getuid()) continue;
    threads += std::stoull(field(process / "status", "Threads").value_or("0"));
  }
  return threads;
}

}  // namespace

std::string processor_name() { return field("/proc/cpuinfo", "model name").value_or("CPU"); }

uint32_t usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  uint64_t cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  for (const fs::path& group : group_folders(root, "cpu")) {
    uint64_t quota = 0;
    uint64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period ||
        (std::ifstream(group / "cpu.cfs_quota_us") >> quota && std::ifstream(group / "cpu.cfs_period_us") >> period)) {
      cores = std::min(cores, quota / period);
    }
  }
  return std::max<uint32_t>(cores, 1);
}

uint64_t available_memory(const fs::path& root) {
  uint64_t bytes = std::numeric_limits<uint64_t>::max();
  if (const auto kibibytes = field(root / "proc/meminfo", "MemAvailable")) bytes = std::stoull(*kibibytes) << 10;
  for (const fs::path& group : group_folders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      bytes = std::min(bytes, number_in(group / file).value_or(bytes));
    }
  }
  return bytes;
}

Room thread_room(const fs::path& root) {
  Room room;
  if (const auto most = soft_limit(RLIMIT_NPROC); most && getuid() != 0) {  // it does not hold for root
    room = room_under(*most, threads_of_user(), std::to_string(*most) + " threads for this user (ulimit -u)");
  }
  for (const fs::path& group : group_folders(root, "pids")) {
    const fs::path file = group / "pids.max";
    const auto most = number_in(file);
    if (!most) continue;
    const uint64_t used = number_in(group / "pids.current").value_or(0);
    const Room under_group = room_under(*most, used, std::to_string(*most) + " threads (" + file.string() + ")");
    if (under_group.left < room.left) room = under_group;
  }
  return room;
}

Room file_room() {
  const auto most = soft_limit(RLIMIT_NOFILE);
  if (!most) return {};
  std::error_code error;
  const uint64_t listed = std::distance(fs::directory_iterator("/proc/self/fd", error), {});
  const uint64_t used = error == std::errc::too_many_files_open ? *most : listed;
  return room_under(*most, used, std::to_string(*most) + " open files (ulimit -n)");
}

Room address_room() {
  const auto most = soft_limit(RLIMIT_AS);
  if (!most) return {};
  const uint64_t used = number_in("/proc/self/statm").value_or(0) * getpagesize();
  return room_under(*most, used, std::to_string(*most >> 20) + " MiB of address space (ulimit -v)");
}

// A container cannot see the groups above its own, nor the user's threads outside it.
std::string limit_on_threads() {
  if (const Room addresses = address_room(); addresses.left <= kStackBytes) return addresses.limit;
  if (const Room threads = thread_room(); threads.left <= kFewThreads) return threads.limit;
  return "a limit on threads (ulimit -u, or a cgroup's pids.max)";
}

Mapping::Mapping(size_t bytes)
    : data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), bytes_(bytes) {
  if (data_ == MAP_FAILED) {
    const int cause = errno;
    const Room room = address_room();
    const std::string under = room.left < bytes ? " under " + room.limit : "";
    throw std::system_error(cause, std::generic_category(),
                            "cannot map " + std::to_string(bytes) + " bytes of memory" + under);
  }
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void Mapping::prefer_huge_pages() { madvise(data_, bytes_, MADV_HUGEPAGE); }

void Mapping::poison(size_t offset, size_t bytes) { std::fill_n(at(offset), bytes, std::byte{0xFF}); }

}  // namespace attnd::cpu
