// A small random transformer whose attention goes through the engine.
#include <algorithm>
#include <cmath>
#include <set>

#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kLayers = 4;
constexpr uint32_t kHeadDim = 16;
constexpr uint32_t kWidth = 8 * kHeadDim;
constexpr uint32_t kKvWidth = 2 * kHeadDim;
constexpr uint32_t kVocabulary = 100;

using Text = std::vector<uint32_t>;

// Projects each token of `in` [tokens, kWidth], scaled to a mean square of 1, by `weights` [outputs, kWidth].
Values project(const Values& in, const Values& weights) {
  Values out;
  for (const float* token = in.data(); token != in.data() + in.size(); token += kWidth) {
    float squares = 0;
    for (uint32_t i = 0; i < kWidth; ++i) squares += token[i] * token[i];
    for (const float* row = weights.data(); row != weights.data() + weights.size(); row += kWidth) {
      float sum = 0;
      for (uint32_t i = 0; i < kWidth; ++i) sum += token[i] * row[i];
      out.push_back(sum / std::sqrt(squares));
    }
  }
  return out;
}

class Transformer {
 public:
  explicit Transformer(Scheduler& s) : s_(s), embedding_(matrix(kVocabulary)), head_(matrix(kVocabulary)) {
    for (Layer& layer : layers_) {
      layer = {scaled(matrix(kWidth), 3), matrix(kKvWidth), matrix(kKvWidth), matrix(kWidth), matrix(kWidth)};
    }
  }

  // The likeliest token to follow each of `text`, which are the rows' tokens.
  Text predict(const Rows& rows, const Text& text) {
    Values state;
    for (const uint32_t token : text) state = state + slice(embedding_, kVocabulary, token);
    for (uint32_t i = 0; i < kLayers; ++i) {
      const Layer& layer = layers_[i];
      const Call call{.layer = i,
                      .data = {project(state, layer.q), project(state, layer.k), project(state, layer.v)},
                      .options = {.inv_freq = frequencies(kHeadDim / 2)}};
      const Values attended = project(s_.step(rows, call).out, layer.out);
      const Values fed = project(state, layer.feed_forward);
      for (size_t j = 0; j < state.size(); ++j) state[j] += attended[j] + std::tanh(fed[j]);
    }
    Text next;
    for (size_t i = 0; i < text.size(); ++i) {
      const Values logits = project(slice(state, text.size(), i), head_);
      next.push_back(std::ranges::max_element(logits) - logits.begin());
    }
    return next;
  }

  // Decodes the sequences greedily and in lockstep, each from `first` at `position`.
  std::vector<Text> generate(const std::vector<SequenceId>& sequences, uint32_t position, uint32_t first) {
    std::vector<Text> texts(sequences.size());
    Text last(sequences.size(), first);
    for (uint32_t step = 0; step < 24; ++step) {
      Rows rows;
      for (const SequenceId sequence : sequences) rows.push_back({sequence, position + step});
      last = predict(rows, last);
      for (size_t i = 0; i < texts.size(); ++i) texts[i].push_back(last[i]);
    }
    return texts;
  }

 private:
  struct Layer {
    Values q, k, v, out, feed_forward;
  };

  Values matrix(size_t outputs) { return s_.random().normal(outputs * kWidth); }

  Scheduler& s_;
  Values embedding_;
  Values head_;
  Layer layers_[kLayers];
};

TEST_CASE("Greedy samples of one prompt are the text that it gives alone", "[invariance][fork][transformer]") {
  Scheduler s({.layers = kLayers, .head_dim = kHeadDim, .page_size = 4, .batch_invariant = true});
  Transformer model(s);
  const Text prompt = {3, 14, 15, 92, 65};

  const uint32_t first = model.predict({{0, 0, 5}}, prompt).back();
  const Text alone = model.generate({0}, 5, first).front();
  CHECK(std::set(alone.begin(), alone.end()).size() >= 10);

  model.predict({{10, 0, 5}}, prompt);
  s.fork(10, {1, 2, 3, 4, 5});
  for (const Text& sample : model.generate({1, 2, 3, 4, 5}, 5, first)) CHECK(sample == alone);

  // The text depends on the cache, and not only on the last token.
  model.predict({{20, 0, 5}}, {27, 18, 28, 18, 65});
  CHECK(model.generate({20}, 5, first).front() != alone);
}

}  // namespace
}  // namespace attnd::testing
