#pragma once

#include <cstdint>
#include <random>

namespace attnd {

// Unpredictable, and different in every process.
inline uint64_t random_word() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>()(random);
}

}  // namespace attnd
