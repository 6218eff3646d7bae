// A softmax that grows a few terms at a time: tile by tile, piece by piece, and last by its sink.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

namespace attnd::cpu {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// The denominator is sum * exp(max). The two stay apart because max + log(sum) forgets the sum once scores are huge.
// Beside it goes the weighted mean of the values so far which, unlike their weighted sum, cannot overflow.
struct Softmax {
  float max = kMasked;
  float sum = 0;

  // What the old mean and the other's count for in the new one.
  struct Shares {
    float own;
    float other;
  };

  Shares join(Softmax other) {
    if (other.sum == 0) return {1, 0};
    const float top = std::max(max, other.max);
    const float own = sum * std::exp(max - top);
    const float others = other.sum * std::exp(other.max - top);
    *this = {top, own + others};
    return {own / sum, others / sum};
  }

  float log_denominator() const { return max + std::log(sum); }
};

}  // namespace attnd::cpu
