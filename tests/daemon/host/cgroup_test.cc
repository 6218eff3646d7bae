// The limits of cgroups, read from a copy of /proc and /sys.
#include <filesystem>
#include <map>

#include "attnd/kernels/cpu/host.h"
#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

struct Root : TempFolder {
  explicit Root(const std::map<std::string, std::string>& files) {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories(std::filesystem::path(path(name)).parent_path());
      write(name, text + "\n");
    }
  }
};

TEST_CASE("A cgroup's limit counts at any depth", "[host]") {
  const std::string tightest = GENERATE("sys/fs/cgroup/", "sys/fs/cgroup/a/", "sys/fs/cgroup/a/b/c/");
  const Root root({{"proc/self/cgroup", "0::/a/b/c"},
                   {"proc/self/mountinfo", "9 1 0:7 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"},
                   {"sys/fs/cgroup/a/b/memory.max", "max"},
                   {"sys/fs/cgroup/a/b/cpu.max", "max 100000"},
                   {"sys/fs/cgroup/a/b/pids.max", "20"},
                   {"sys/fs/cgroup/a/other/memory.max", "1"},
                   {tightest + "memory.max", "4096"},
                   {tightest + "cpu.max", "150000 100000"},
                   {tightest + "pids.max", "100"},
                   {tightest + "pids.current", "93"}});
  CHECK(cpu::available_memory(root.path()) == 4096);
  CHECK(cpu::usable_cores(root.path()) == 1);
  CHECK(cpu::thread_room(root.path()).left == 7);
  CHECK_THAT(cpu::thread_room(root.path()).limit, ContainsSubstring(tightest + "pids.max"));
}

TEST_CASE("Limits count under cgroup v1, where a container has only its own groups mounted", "[host]") {
  const std::string quota = GENERATE("50000", "-1");
  const Root root({{"proc/self/cgroup", "4:cpuset:/\n3:cpu,cpuacct:/box\n2:memory:/box/a\n1:pids:/elsewhere"},
                   {"proc/self/mountinfo",
                    "7 1 0:7 /box /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                    "8 1 0:8 /box /memory rw - cgroup cgroup rw,memory\n"
                    "9 1 0:9 /box /pids rw - cgroup cgroup rw,pids"},
                   {"cpu/cpu.cfs_quota_us", quota},
                   {"cpu/cpu.cfs_period_us", "100000"},
                   {"memory/memory.limit_in_bytes", "9223372036854771712"},
                   {"memory/a/memory.limit_in_bytes", "8192"},
                   {"pids/pids.max", "1"}});
  CHECK(cpu::available_memory(root.path()) == 8192);
  CHECK(cpu::usable_cores(root.path()) == (quota == "-1" ? cpu::usable_cores(TempFolder().path()) : 1));
  CHECK_THAT(cpu::thread_room(root.path()).limit, !ContainsSubstring("pids.max"));
}

}  // namespace
}  // namespace attnd::testing
