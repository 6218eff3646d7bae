// A request in miniature: a prompt in two chunks, a few decoded tokens, a fork, and all samples decoded in lockstep.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <span>

#include "attnd/client/attnctl/temporary_session.h"

namespace attnd::attnctl {
namespace {

constexpr double kTolerance = 1e-2;  // relative error, for each token alone

// One layer of one sequence, as the daemon should hold it.
struct History {
  std::vector<float> k;  // [tokens, kv_heads, head_dim]
  std::vector<float> v;  // [tokens, kv_heads, v_dim], or empty in a latent layer
};

// The newest token's output, for its queries `q` [q_heads, head_dim].
std::vector<double> attend(std::span<const float> q, const History& history, const v1::LayerGroup& shape) {
  const size_t dim = shape.head_dim();
  const size_t v_dim = shape.v_dim();
  const size_t q_heads = q.size() / dim;
  const size_t tokens = history.k.size() / dim / shape.kv_heads();
  size_t first = shape.chunk() != 0 ? (tokens - 1) / shape.chunk() * shape.chunk() : 0;
  if (shape.window() != 0) first = tokens - std::min<size_t>(tokens, shape.window());
  std::vector<double> out(q_heads * v_dim);
  for (size_t head = 0; head < q_heads; ++head) {
    const auto query = q.subspan(head * dim, dim);
    double total = 0;
    for (size_t token = first; token < tokens; ++token) {
      const size_t at = token * shape.kv_heads() + head / (q_heads / shape.kv_heads());
      const float* key = &history.k[at * dim];
      const float* value = shape.latent() ? key : &history.v[at * v_dim];
      // No score exceeds 4 sqrt(dim), so the exponential cannot overflow.
      const double weight = std::exp(std::inner_product(query.begin(), query.end(), key, 0.0) / std::sqrt(dim));
      total += weight;
      for (size_t i = 0; i < v_dim; ++i) out[head * v_dim + i] += weight * value[i];
    }
    for (size_t i = 0; i < v_dim; ++i) out[head * v_dim + i] /= total;
  }
  return out;
}

double relative_error(std::span<const float> got, const std::vector<double>& want) {
  double error = 0;
  for (size_t i = 0; i < want.size(); ++i) error += (got[i] - want[i]) * (got[i] - want[i]);
  return std::sqrt(error / std::inner_product(want.begin(), want.end(), want.begin(), 0.0));
}

class Smoke {
 public:
  explicit Smoke(const Daemon& daemon) : temporary_(daemon), layers_{temporary_.cache().layers() - 1} {
    for (const v1::LayerGroup& group : temporary_.layers().groups()) layers_.insert(group.layers(0));
  }

  // Adds `tokens` to each of the sequences, in each group's first layer, and in the last of all.
  void advance(const std::vector<uint64_t>& sequences, uint32_t tokens) {
    for (const uint32_t layer : layers_) step(layer, sequences, tokens);
  }

  void fork(uint64_t source, const std::vector<uint64_t>& targets) {
    temporary_.session().fork(source, targets);
    for (const uint32_t layer : layers_) {
      for (const uint64_t target : targets) held_[{target, layer}] = held_[{source, layer}];
    }
  }

  Report report() const {
    return {{"ok", true},
            {"backend", temporary_.description().backend()},
            {"steps", steps_},
            {"max_relative_error", worst_},
            {"tolerance", kTolerance}};
  }

 private:
  void step(uint32_t layer, const std::vector<uint64_t>& sequences, uint32_t tokens) {
    throw_if_interrupted();
    const v1::LayerGroup& shape = temporary_.layers()[layer];
    const uint32_t kv_heads = shape.kv_heads();
    const uint32_t q_heads = temporary_.q_heads(shape, 2);
    const size_t q_size = size_t{q_heads} * shape.head_dim();
    const size_t out_size = size_t{q_heads} * shape.v_dim();
    const size_t k_size = size_t{kv_heads} * shape.head_dim();
    const size_t v_size = shape.latent() ? 0 : size_t{kv_heads} * shape.v_dim();
    const uint32_t total = sequences.size() * tokens;
    const std::vector<float> q = exact_values(total * q_size, random_);
    const std::vector<float> k = exact_values(total * k_size, random_);
    const std::vector<float> v = exact_values(total * v_size, random_);

    client::Step request = temporary_.new_step(layer);
    for (const uint64_t id : sequences) client::add_row(request, id, held_[{id, layer}].k.size() / k_size, tokens);
    *request.mutable_q() = client::encode(q, {total, q_heads, shape.head_dim()}, v1::DTYPE_F32);
    *request.mutable_k() = client::encode(k, {total, kv_heads, shape.head_dim()}, v1::DTYPE_F32);
    if (!shape.latent()) *request.mutable_v() = client::encode(v, {total, kv_heads, shape.v_dim()}, v1::DTYPE_F32);
    const client::Reply reply = temporary_.session().step(request);
    ++steps_;

    if (reply.out().data().size() != total * out_size * sizeof(float)) fail("out has the wrong size");
    if (client::decode(reply.k_rd()) != k || (!shape.latent() && client::decode(reply.v_rd()) != v))
      fail("k_rd or v_rd is not what was sent");
    const std::vector<float> out = client::decode(reply.out());
    for (size_t token = 0; token < total; ++token) {
      History& history = held_[{sequences[token / tokens], layer}];
      std::copy_n(k.data() + token * k_size, k_size, std::back_inserter(history.k));
      std::copy_n(v.data() + token * v_size, v_size, std::back_inserter(history.v));
      const double error =
          relative_error({&out[token * out_size], out_size}, attend({&q[token * q_size], q_size}, history, shape));
      if (!(error <= kTolerance)) fail(fmt::format("token {} is off by {:.3g}, above {}", token, error, kTolerance));
      worst_ = std::max(worst_, error);
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw WrongResult(fmt::format("step {}: {}", steps_, cause));
  }

  TemporarySession temporary_;
  std::set<uint32_t> layers_;
  std::map<std::pair<uint64_t, uint32_t>, History> held_;  // by sequence and layer
  std::mt19937 random_{1};
  uint64_t steps_ = 0;
  double worst_ = 0;
};

}  // namespace

Report smoke(const Daemon& daemon) {
  Smoke test(daemon);
  test.advance({0}, 13);
  test.advance({0}, 7);
  for (int i = 0; i < 3; ++i) test.advance({0}, 1);
  test.fork(0, {1, 2});
  for (int i = 0; i < 4; ++i) test.advance({0, 1, 2}, 1);
  return test.report();
}

}  // namespace attnd::attnctl
