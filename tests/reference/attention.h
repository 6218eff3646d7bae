// Attention and rotary embedding as attention.proto defines them, one token at a time, in float64.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace attnd::reference {

// The relative error that each token's output must stay within.
constexpr double kTolerance = 1e-2;

// One layer of one sequence, from position 0, holding the values that the cache stores.
struct Context {
  uint32_t kv_heads;
  uint32_t head_dim;
  std::span<const float> k;  // [tokens, kv_heads, head_dim]
  std::span<const float> v;
};

struct Options {
  std::optional<float> scale;
  uint32_t window = 0;
  float softcap = 0;
  std::span<const float> sinks;
};

struct Attention {
  std::vector<double> out;  // [q_heads, head_dim]
  std::vector<double> lse;  // [q_heads]
};

// The token at `position`, whose queries are `q` [q_heads, head_dim], attends to that position and those before it.
Attention attend(std::span<const float> q, const Context& context, uint32_t position, const Options& options = {});

struct Rope {
  std::span<const float> inv_freq;
  bool interleaved = false;
  float magnitude = 1;
};

// Rotates one token's vectors [heads, head_dim] in place.
void rotate(std::span<float> token, uint32_t head_dim, uint64_t position, const Rope& rope);

// |got - want| / |want| in the Euclidean norm, to be taken over one token. It is never NaN: where the sizes differ or
// either side is not finite, it is infinite.
double relative_error(std::span<const float> got, std::span<const double> want);
double relative_error(std::span<const float> got, std::span<const float> want);

}  // namespace attnd::reference
