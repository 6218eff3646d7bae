#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace attnd::reference {

// Seeded data that is the same with every standard library, and quick enough to fill gigabytes.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  // From `low` to `high`, both included.
  uint32_t between(uint32_t low, uint32_t high);
  // 0 to count - 1, in random order.
  std::vector<uint32_t> permutation(uint32_t count);

  // Normal, with mean 0.
  void fill_normal(std::span<float> values, float deviation = 1);
  std::vector<float> normal(size_t count, float deviation = 1);

 private:
  uint64_t state_;
};

}  // namespace attnd::reference
