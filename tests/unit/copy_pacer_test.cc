#include "attnd/runtime/queue/copy_pacer.h"

#include <cstring>

#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr size_t kBurst = CopyPacer::kBurstBytes;

// Copies of many sizes, which leave a gap after each target.
struct PacedCopies {
  PacedCopies() {
    for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(1 + i % 251);
    size_t offset = 0;
    for (const size_t bytes : {kBurst - 1, size_t{1}, size_t{64}, 2 * kBurst, kBurst / 2, 3 * kBurst}) {
      all.push_back({&target[offset], &source[offset], bytes});
      std::memcpy(&wanted[offset], &source[offset], bytes);
      offset += bytes + 8;
      total += bytes;
    }
    left = all;
  }

  // Makes the copies that the pacer gives, and counts their bytes.
  size_t make(uint64_t finished_jobs, std::chrono::nanoseconds time) {
    size_t made = 0;
    for (const auto& [to, from, bytes] : pacer.take(left, finished_jobs, std::chrono::steady_clock::time_point(time))) {
      std::memcpy(to, from, bytes);
      made += bytes;
    }
    return made;
  }

  std::vector<std::byte> source{7 * kBurst}, target{7 * kBurst}, wanted{7 * kBurst};
  std::vector<ByteCopy> all;
  std::span<ByteCopy> left;
  size_t total = 0;
  CopyPacer pacer;
};

TEST_CASE("Beside steps, copies go in bursts, and each byte goes once", "[copy-pacer]") {
  PacedCopies copies;
  const size_t bursts = copies.total / kBurst;
  for (size_t job = 1; job <= bursts; ++job) CHECK(copies.make(job, job * 2 * CopyPacer::kQuietTime) == kBurst);
  CHECK(copies.make(bursts + 1, std::chrono::seconds(1)) == copies.total % kBurst);
  CHECK(copies.left.empty());
  CHECK((copies.target == copies.wanted));
}

TEST_CASE("Once steps have stopped, the rest of the copies go together", "[copy-pacer]") {
  PacedCopies copies;
  CHECK(copies.make(1, {}) == kBurst);
  CHECK(copies.make(1, CopyPacer::kQuietTime - std::chrono::nanoseconds(1)) == kBurst);
  CHECK(copies.make(1, CopyPacer::kQuietTime) == copies.total - 2 * kBurst);
  CHECK(copies.left.empty());
  CHECK((copies.target == copies.wanted));
}

}  // namespace
}  // namespace attnd::testing
