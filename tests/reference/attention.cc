#include "attnd/tests/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace attnd::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double dot(const double* a, const double* b, size_t size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
  for (size_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

// Turns scores into softmax weights, and returns the log of the denominator.
double softmax(std::span<double> scores, double sink) {
  const double top = std::max(std::ranges::max(scores), sink);
  double total = std::exp(sink - top);
  for (double& score : scores) total += score = std::exp(score - top);
  for (double& score : scores) score /= total;
  return top + std::log(total);
}

}  // namespace

Attention attend(std::span<const float> q, const Context& context, uint32_t position, const Options& options) {
  const size_t dim = context.head_dim;
  const size_t width = context.kv_heads * dim;
  if (std::min(context.k.size(), context.v.size()) <= position * width) {
    throw std::out_of_range("the reference's context ends before the token's position");
  }
  const size_t q_heads = q.size() / dim;
  const size_t group = q_heads / context.kv_heads;
  const size_t seen = options.window != 0 ? std::min(options.window, position + 1) : position + 1;
  const size_t first = position + 1 - seen;
  const double scale = options.scale ? *options.scale : 1 / std::sqrt(static_cast<double>(dim));
  const double cap = options.softcap;

  const std::vector<double> queries(q.begin(), q.end());
  std::vector<double> token(width);
  std::vector<double> weights(q_heads * seen);  // [q_heads, seen]
  for (size_t t = 0; t < seen; ++t) {
    std::copy_n(&context.k[(first + t) * width], width, token.begin());
    for (size_t h = 0; h < q_heads; ++h) {
      const double score = scale * dot(&queries[h * dim], &token[h / group * dim], dim);
      weights[h * seen + t] = cap != 0 ? cap * std::tanh(score / cap) : score;
    }
  }

  Attention result{std::vector<double>(q.size()), std::vector<double>(q_heads)};
  for (size_t h = 0; h < q_heads; ++h) {
    result.lse[h] = softmax({&weights[h * seen], seen}, options.sinks.empty() ? -kInfinity : options.sinks[h]);
  }

  for (size_t t = 0; t < seen; ++t) {
    std::copy_n(&context.v[(first + t) * width], width, token.begin());
    for (size_t h = 0; h < q_heads; ++h) {
      const double weight = weights[h * seen + t];
      const double* value = &token[h / group * dim];
      for (size_t i = 0; i < dim; ++i) result.out[h * dim + i] += weight * value[i];
    }
  }
  return result;
}

void rotate(std::span<float> token, uint32_t head_dim, uint64_t position, const Rope& rope) {
  const size_t pairs = rope.inv_freq.size();
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle = static_cast<double>(position) * rope.inv_freq[pair];
    const double cos = rope.magnitude * std::cos(angle);
    const double sin = rope.magnitude * std::sin(angle);
    for (size_t head = 0; head < token.size(); head += head_dim) {
      float& x = token[head + (rope.interleaved ? 2 * pair : pair)];
      float& y = token[head + (rope.interleaved ? 2 * pair + 1 : pair + pairs)];
      const double turned_x = x * cos - y * sin;
      y = static_cast<float>(x * sin + y * cos);
      x = static_cast<float>(turned_x);
    }
  }
}

double relative_error(std::span<const float> got, std::span<const double> want) {
  if (got.size() != want.size()) return kInfinity;
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    difference += (got[i] - want[i]) * (got[i] - want[i]);
    size += want[i] * want[i];
  }
  if (!std::isfinite(difference)) return kInfinity;
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

double relative_error(std::span<const float> got, std::span<const float> want) {
  return relative_error(got, std::vector<double>(want.begin(), want.end()));
}

}  // namespace attnd::reference
