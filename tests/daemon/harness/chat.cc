#include "attnd/tests/daemon/harness/chat.h"

#include <algorithm>

#include "attnd/tests/reference/attention.h"

namespace attnd::testing {
namespace {

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("a wrong reply: " + what);
}

// Of the tokens from `first` on. They are multiples of 1/8, which the cache holds exactly.
std::vector<float> values_of(const Text& text, uint32_t first, const v1::LayerGroup& shape, char tensor) {
  std::vector<float> values;
  for (const uint64_t token : std::span(text).subspan(first)) {
    reference::Random random(token + 256 * uint64_t{shape.layers(0)} + tensor);
    for (uint32_t i = 0; i < shape.kv_heads() * shape.head_dim(); ++i)
      values.push_back(static_cast<float>(random.between(0, 32)) / 8 - 2);
  }
  return values;
}

}  // namespace

Words chat_flags(uint32_t pages, const std::string& host_size) {
  return {"--layer=kv_heads=2,head_dim=16,window=24", "--layer=kv_heads=1,head_dim=32", "--scheduler-pages=0",
          "--pages=" + std::to_string(pages), "--host-cache-size=" + host_size};
}

Text extended(Text text, uint32_t tokens, uint64_t theme) {
  while (tokens-- > 0) text.push_back(reference::Random((text.empty() ? 0 : text.back()) ^ theme).bits());
  return text;
}

std::string keys_of(const Text& text) {
  std::string keys;
  for (size_t end = kPageSize; end <= text.size(); end += kPageSize) {
    reference::Random random(text[end - 1]);
    for (int i = 0; i < 32; ++i) keys.push_back(static_cast<char>(random.bits()));
  }
  return keys;
}

void Chat::write(uint64_t sequence, const Text& text) {
  const uint32_t first = texts.contains(sequence) ? texts[sequence].size() : 0;
  const uint32_t tokens = text.size() - first;
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    const v1::LayerGroup& shape = session.layers()[layer];
    const auto tensor = [&](char name) {
      return client::encode(values_of(text, first, shape, name), {tokens, shape.kv_heads(), shape.head_dim()},
                            v1::DTYPE_F32);
    };
    Step step;
    step.set_layer(layer);
    client::add_row(step, sequence, first, tokens);
    *step.mutable_q() = tensor('q');
    *step.mutable_k() = tensor('k');
    *step.mutable_v() = tensor('v');
    Reply reply;
    try {
      reply = session.step(step);
    } catch (const client::Refused&) {
      if (layer > 0) release(sequence);  // a save that began after the first layer shares its last page
      throw;
    }
    const std::vector<float> k = values_of(text, 0, shape, 'k');
    const std::vector<float> v = values_of(text, 0, shape, 'v');
    for (uint32_t i = 0; i < tokens; ++i) {
      const auto want =
          reference::attend(client::decode(client::slice(step.q(), i, 1)), {shape.kv_heads(), shape.head_dim(), k, v},
                            first + i, {.window = shape.window()});
      const std::vector<float> got = client::decode(client::slice(reply.out(), i, 1));
      expect(reference::relative_error(got, want.out) <= reference::kTolerance, "out");
    }
  }
  texts[sequence] = text;
}

uint32_t Chat::adopt(uint64_t sequence, const Text& text) {
  const uint32_t tokens = session.adopt(sequence, keys_of(text));
  expect(tokens % kPageSize == 0 && tokens <= text.size(), "the number of adopted tokens");
  if (tokens > 0) texts[sequence].assign(text.begin(), text.begin() + tokens);
  return tokens;
}

void Chat::release(uint64_t sequence) {
  session.release({sequence});
  texts.erase(sequence);
}

void Chat::check_lengths() const {
  const auto agree = [](const v1::Sequence& listed, const auto& own) {
    return listed.id() == own.first && std::ranges::count(listed.lengths(), own.second.size()) == kLayers;
  };
  expect(std::ranges::equal(session.list(), texts, agree), "the list of sequences");
}

void Chat::check_contents(uint64_t sequence) const {
  const v1::Sequence listed = session.list({sequence}).at(0);
  for (int layer = 0; layer < listed.firsts_size(); ++layer) {
    v1::ReadCacheRequest request;
    request.set_sequence(sequence);
    request.set_layer(layer);
    request.set_position(listed.firsts(layer));
    request.set_to_end(true);
    const v1::ReadCacheResponse reply = session.read(request);
    const auto want = [&](char name) {
      return values_of(texts.at(sequence), request.position(), session.layers()[layer], name);
    };
    expect(client::decode(reply.k()) == want('k') && client::decode(reply.v()) == want('v'), "the cached k and v");
  }
}

}  // namespace attnd::testing
