#include "attnd/tests/reference/random.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace attnd::reference {
namespace {

// Drawing from this table costs 16 random bits and no logarithm. It is filled by the Box-Muller transform.
std::vector<float> make_normal_table() {
  Random random(0);
  const auto uniform = [&] { return std::ldexp(static_cast<double>((random.bits() >> 11) + 1), -53); };
  std::vector<float> table(1 << 16);
  for (size_t i = 0; i < table.size(); i += 2) {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    table[i] = static_cast<float>(radius * std::cos(2 * std::numbers::pi * uniform()));
    table[i + 1] = -table[i];  // so that the mean is exactly 0
  }
  return table;
}

}  // namespace

// SplitMix64.
uint64_t Random::bits() {
  uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return mixed ^ mixed >> 31;
}

uint32_t Random::between(uint32_t low, uint32_t high) {
  return low + static_cast<uint32_t>(bits() % (uint64_t{high} - low + 1));
}

std::vector<uint32_t> Random::permutation(uint32_t count) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (uint32_t i = 1; i < count; ++i) std::swap(order[i], order[between(0, i)]);
  return order;
}

void Random::fill_normal(std::span<float> values, float deviation) {
  static const std::vector<float> kTable = make_normal_table();
  uint64_t spare = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    spare = i % 4 == 0 ? bits() : spare >> 16;
    values[i] = deviation * kTable[spare & 0xFFFF];
  }
}

std::vector<float> Random::normal(size_t count, float deviation) {
  std::vector<float> values(count);
  fill_normal(values, deviation);
  return values;
}

}  // namespace attnd::reference
