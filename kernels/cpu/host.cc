#include "attnd/kernels/cpu/host.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <optional>
#include <system_error>
#include <thread>

namespace attnd::cpu {
namespace {

// From a file of "name: value" lines.
std::optional<std::string> field(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return std::nullopt;
}

}  // namespace

std::string processor_name() { return field("/proc/cpuinfo", "model name").value_or("CPU"); }

uint32_t usable_cores() {
  cpu_set_t allowed;
  uint64_t cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  // Where there is no limit, a control group's file says "max", which does not read as a number.
  uint64_t quota = 0;
  uint64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) cores = std::min(cores, quota / period);
  return std::max<uint32_t>(cores, 1);
}

uint64_t available_memory() {
  uint64_t bytes = std::numeric_limits<uint64_t>::max();
  if (const auto kibibytes = field("/proc/meminfo", "MemAvailable")) bytes = std::stoull(*kibibytes) << 10;
  uint64_t limit = 0;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> limit) bytes = std::min(bytes, limit);
  return bytes;
}

Mapping::Mapping(size_t bytes)
    : data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), bytes_(bytes) {
  if (data_ == MAP_FAILED) {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), "cannot map " + std::to_string(bytes) + " bytes of memory");
  }
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void Mapping::prefer_huge_pages() { madvise(data_, bytes_, MADV_HUGEPAGE); }

void Mapping::poison(size_t offset, size_t bytes) { std::fill_n(at(offset), bytes, std::byte{0xFF}); }

}  // namespace attnd::cpu
