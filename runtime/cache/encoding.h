// How a sequence's keys and values were turned into what its pages hold. Whoever reads them must use the same.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

namespace attnd {

// A digest of a step's rotary setting, or of its having none. A step that only appends, with none, may bring keys that
// were rotated elsewhere, and so tells nothing.
using Rotary = uint64_t;
constexpr Rotary kUnknownRotary = 0;

inline bool differ(Rotary a, Rotary b) { return a != b && a != kUnknownRotary && b != kUnknownRotary; }

struct LayerEncoding {
  float k_scale = 1;  // on an FP8 cache
  float v_scale = 1;
  Rotary rotary = kUnknownRotary;

  auto operator<=>(const LayerEncoding&) const = default;
};

using Encoding = std::vector<LayerEncoding>;  // by layer

inline bool differ(const Encoding& a, const Encoding& b) {
  return !std::ranges::equal(a, b, [](const LayerEncoding& x, const LayerEncoding& y) {
    return x.k_scale == y.k_scale && x.v_scale == y.v_scale && !differ(x.rotary, y.rotary);
  });
}

}  // namespace attnd
