#include "attnd/bench/kernel/check.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "attnd/common/parallel.h"
#include "attnd/tests/reference/attention.h"
#include "attnd/tests/reference/formats.h"
#include "attnd/tests/reference/random.h"

namespace attnd::bench {
namespace {

// The samples of one check attend to about this many tokens in all.
constexpr uint32_t kTokenBudget = 1U << 19;
// The reference takes a context in stretches, so that it needs little memory however long the row is.
constexpr uint32_t kStretch = 256;

bool same(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

Checker::Checker(const Workload& workload) : workload_(workload), shape_(workload.shape()) {
  const uint32_t longest = std::ranges::max(shape_.rows, {}, &RowShape::context).context;
  const uint32_t count = std::clamp(kTokenBudget / (longest - shape_.first_seen(longest - 1)), 8U, 128U);
  const uint32_t group = shape_.q_heads / shape_.kv_heads;
  const uint32_t heads = std::min(group, 4U);
  reference::Random random(0);
  for (uint32_t i = 0; i < count; ++i) {
    const auto row = static_cast<uint32_t>(i * shape_.rows.size() / count);
    const uint32_t position = random.between(shape_.rows[row].position(), shape_.rows[row].context - 1);
    const uint32_t kv_head = i % shape_.kv_heads;
    samples_.push_back({row, position, kv_head, kv_head * group + random.between(0, group - heads), heads});
  }
}

double Checker::check(Turn turn, const Qkv<Bytes>& results) {
  const reference::Format format = reference::format_of(shape_.dtype);
  const Qkv<Bytes>& inputs = workload_.inputs()[turn.input];
  for (const Part part : {kK, kV}) {
    if (!(shape_.fp8 ? same(results[part], reference::encode(as_cached(inputs[part], part), format))
                     : same(results[part], inputs[part]))) {
      throw std::runtime_error(fmt::format("{} is not what was appended", part == kK ? "k_rd" : "v_rd"));
    }
  }
  if (results[kQ].size() != inputs[kQ].size()) throw std::runtime_error("out is not the size of q");

  auto& wanted = expected_[turn];
  if (wanted.empty()) {
    wanted.resize(samples_.size());
    parallel_for(samples_.size(), [&](size_t i) { wanted[i] = expected(turn, samples_[i]); });
  }
  double worst = 0;
  for (size_t i = 0; i < samples_.size(); ++i) {
    const Sample& sample = samples_[i];
    const size_t token = workload_.first_token(sample.row) + sample.position - shape_.rows[sample.row].position();
    const auto got = heads_of(results[kQ], token * shape_.q_heads + sample.first_head, sample.heads);
    const double error = reference::relative_error(reference::decode(got, format), wanted[i]);
    if (error > reference::kTolerance) {
      throw std::runtime_error(fmt::format("out has a relative error of {:.2g} in row {}, position {}, heads {} to {}",
                                           error, sample.row, sample.position, sample.first_head,
                                           sample.first_head + sample.heads - 1));
    }
    worst = std::max(worst, error);
  }
  return worst;
}

std::vector<float> Checker::as_cached(std::span<const std::byte> bytes, Part part) const {
  std::vector<float> values = reference::decode(bytes, reference::format_of(shape_.dtype));
  if (shape_.fp8) {
    const float scale = part == kK ? Workload::kScales.k : Workload::kScales.v;
    for (float& value : values) value /= scale;
    reference::round_all(values, reference::Format::kFP8);
    for (float& value : values) value *= scale;
  }
  return values;
}

std::span<const std::byte> Checker::heads_of(std::span<const std::byte> vectors, size_t first, size_t count) const {
  const size_t head_bytes = size_t{shape_.head_dim} * size_of(shape_.dtype);
  return vectors.subspan(first * head_bytes, count * head_bytes);
}

std::vector<double> Checker::expected(Turn turn, const Sample& sample) const {
  const auto queries =
      heads_of(workload_.token(turn, sample.row, sample.position, kQ), sample.first_head, sample.heads);
  const std::vector<float> q = reference::decode(queries, reference::format_of(shape_.dtype));

  // Scores here are under 30, so the softmax's sums fit a double as they are.
  std::vector<double> out(q.size());
  std::vector<double> denominators(sample.heads);
  for (uint32_t first = shape_.first_seen(sample.position); first <= sample.position; first += kStretch) {
    const uint32_t last = std::min(sample.position, first + kStretch - 1);
    const auto gather = [&](Part part) {
      Bytes bytes;
      for (uint32_t position = first; position <= last; ++position) {
        const auto head = heads_of(workload_.token(turn, sample.row, position, part), sample.kv_head, 1);
        bytes.insert(bytes.end(), head.begin(), head.end());
      }
      return as_cached(bytes, part);
    };
    const auto stretch = reference::attend(q, {1, shape_.head_dim, gather(kK), gather(kV)}, last - first);
    for (size_t head = 0; head < sample.heads; ++head) {
      const double weight = std::exp(stretch.lse[head]);
      denominators[head] += weight;
      for (size_t i = head * shape_.head_dim; i < (head + 1) * shape_.head_dim; ++i) out[i] += weight * stretch.out[i];
    }
  }
  for (size_t i = 0; i < out.size(); ++i) out[i] /= denominators[i / shape_.head_dim];
  return out;
}

}  // namespace attnd::bench
