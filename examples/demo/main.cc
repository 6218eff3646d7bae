// attnd-demo: runs one layer of a real model through a daemon, and holds every result against the model's own.
// It is also the example of how to use the client library.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "attnd/client/client.h"
#include "attnd/client/safetensors.h"

namespace attnd {
namespace {

// Of each token's output. The model's own is rounded to bfloat16, which alone accounts for about 2e-3.
constexpr double kTolerance = 1e-2;

// Tokens of the fixture, by their place in its prompt.
using Tokens = std::vector<uint32_t>;

Tokens range(uint32_t first, uint32_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// The recorded q, k, v and out, each [tokens, heads, head_dim].
class Fixture {
 public:
  explicit Fixture(const std::string& path) {
    const std::vector<std::string> names = {"q", "k", "v", "out"};
    tensors_ = client::read_safetensors(path, names).tensors;
    for (const std::string& name : names) {
      if (!tensors_.contains(name) || tensors_[name].shape_size() != 3) {
        throw client::FileError(path, "it has no tensor " + name + " of three dimensions");
      }
    }
  }

  uint32_t length() const { return tensors_.at("q").shape(0); }

  v1::Tensor pick(const std::string& name, const Tokens& tokens) const {
    const v1::Tensor& all = tensors_.at(name);
    v1::Tensor picked = client::slice(all, 0, 0);
    picked.set_shape(0, tokens.size());
    for (const uint32_t token : tokens) picked.mutable_data()->append(client::slice(all, token, 1).data());
    return picked;
  }

  // A step with these tokens' q, k and v. It has no rows yet.
  client::Step step(const Tokens& tokens) const {
    client::Step step;
    *step.mutable_q() = pick("q", tokens);
    *step.mutable_k() = pick("k", tokens);
    *step.mutable_v() = pick("v", tokens);
    return step;
  }

 private:
  std::map<std::string, v1::Tensor> tensors_;
};

// Compares replies with the fixture, and throws at the first token that is wrong.
class Check {
 public:
  explicit Check(const Fixture& fixture) : fixture_(fixture) {}

  // `tokens` are the step's first.
  void operator()(const client::Reply& reply, const Tokens& tokens) {
    const auto count = static_cast<uint32_t>(tokens.size());
    if (client::slice(reply.k_rd(), 0, count).data() != fixture_.pick("k", tokens).data() ||
        client::slice(reply.v_rd(), 0, count).data() != fixture_.pick("v", tokens).data()) {
      throw std::runtime_error("k_rd or v_rd is not what was appended");
    }
    for (uint32_t i = 0; i < count; ++i) {
      const double error = relative_error(client::decode(client::slice(reply.out(), i, 1)),
                                          client::decode(fixture_.pick("out", {tokens[i]})));
      if (!(error <= kTolerance)) {
        throw std::runtime_error(
            fmt::format("token {} has an error of {:.1e}, over the tolerance of {}", tokens[i], error, kTolerance));
      }
      worst_ = std::max(worst_, error);
    }
  }

  void report(const std::string& title) const { fmt::print("{:<58} worst error {:.1e}\n", title, worst_); }

 private:
  static double relative_error(const std::vector<float>& got, const std::vector<float>& want) {
    double difference = 0;
    double size = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      difference += std::pow(got.at(i) - want[i], 2);
      size += std::pow(want[i], 2);
    }
    return std::sqrt(difference / size);
  }

  const Fixture& fixture_;
  double worst_ = 0;
};

void decode_prompt(const client::Session& session, const Fixture& fixture) {
  constexpr uint64_t kSequence = 1;
  Check check(fixture);
  for (uint32_t position = 0; position < fixture.length(); ++position) {
    client::Step step = fixture.step({position});
    client::add_row(step, kSequence, position);
    check(session.step(step), {position});
  }
  session.release({kSequence});
  check.report(fmt::format("Decode: {} tokens, one at a time", fixture.length()));
}

void extend_and_fork(const client::Session& session, const Fixture& fixture) {
  constexpr uint64_t kSource = 1;
  constexpr uint32_t kChunk = 67;
  constexpr uint32_t kPrompt = 3 * kChunk;  // it ends inside a page, which the forks must then copy

  Check check_chunk(fixture);
  for (uint32_t position = 0; position < kPrompt; position += kChunk) {
    client::Step step = fixture.step(range(position, kChunk));
    client::add_row(step, kSource, position, kChunk);
    check_chunk(session.step(step), range(position, kChunk));
  }
  check_chunk.report(fmt::format("Extend: {} tokens, in chunks of {}", kPrompt, kChunk));

  const std::vector<uint64_t> forks = {2, 3, 4, 5};
  session.fork(kSource, forks);
  Check check_forks(fixture);
  for (uint32_t position = kPrompt; position < fixture.length(); ++position) {
    // The forks follow the real prompt. The source goes another way, which they must not see.
    const Tokens real(forks.size(), position);
    Tokens all = real;
    all.push_back(position - kPrompt);
    client::Step step = fixture.step(all);
    for (const uint64_t fork : forks) client::add_row(step, fork, position);
    client::add_row(step, kSource, position);
    check_forks(session.step(step), real);
  }
  session.release(forks);
  session.release({kSource});
  check_forks.report(fmt::format("Fork: {} forks decode {} more each", forks.size(), fixture.length() - kPrompt));
}

// Repeating every token equally often leaves a softmax's result as it was, so the model's output checks this too.
void decode_long_context(const client::Session& session, const Fixture& fixture, uint32_t layers) {
  using Clock = std::chrono::steady_clock;
  constexpr uint64_t kSequence = 1;
  constexpr uint32_t kContext = 16384;
  constexpr uint32_t kPeriod = 128;
  constexpr size_t kRounds = 9;

  Tokens repeated(kContext);
  for (uint32_t position = 0; position < kContext; ++position) repeated[position] = position % kPeriod;
  client::Step load;
  *load.mutable_k() = fixture.pick("k", repeated);
  *load.mutable_v() = fixture.pick("v", repeated);
  load.set_skip_read_back(true);
  client::add_row(load, kSequence, 0, kContext);
  for (uint32_t layer = 0; layer < layers; ++layer) {
    load.set_layer(layer);
    session.step(load);
  }

  const Tokens last = {repeated.back()};
  client::Step step = fixture.step(last);
  client::add_row(step, kSequence, kContext - 1).set_rewind(true);
  Check check(fixture);
  client::Stream stream = session.stream();
  // The median microseconds a step, over rounds of all the layers.
  const auto time_steps = [&](size_t depth) {
    std::vector<double> times;
    while (times.size() < kRounds) {
      std::vector<client::Reply> replies;
      const auto start = Clock::now();
      for (uint32_t layer = 0; layer < layers; ++layer) {
        if (stream.in_flight() == depth) replies.push_back(stream.receive());
        step.set_layer(layer);
        stream.send(step);
      }
      while (stream.in_flight() != 0) replies.push_back(stream.receive());
      times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count() / layers);
      for (const client::Reply& reply : replies) check(reply, last);
    }
    std::ranges::sort(times);
    return times[kRounds / 2];
  };
  const std::pair<const char*, double> speeds[] = {{"one at a time", time_steps(1)}, {"pipelined", time_steps(layers)}};
  stream.finish();

  check.report(fmt::format("Long context: {} tokens in each of {} layers", kContext, layers));
  const auto bytes = static_cast<double>(load.k().data().size() + load.v().data().size());
  for (const auto& [pace, microseconds] : speeds) {
    fmt::print("  {:<14} {:7.1f} us a step through gRPC, {:.1f} GB/s of K and V\n", pace, microseconds,
               bytes / microseconds / 1e3);
  }
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) try {
  if (argc != 3) {
    fmt::print(stderr, "usage: attnd-demo ADDRESS FIXTURE\nexamples/demo/run starts a daemon and calls this.\n");
    return 2;
  }
  const attnd::Fixture fixture(argv[2]);
  const attnd::client::Client client(argv[1]);
  const attnd::v1::DescribeResponse daemon = client.describe();
  fmt::print("attnd {}, {} backend, {}\nErrors are relative to the model's own output; the tolerance is {}.\n\n",
             daemon.version(), daemon.backend(), daemon.device(), attnd::kTolerance);

  // With a lease, the daemon frees our pages even if we fail before closing.
  const attnd::client::Session session = client.open("demo", std::chrono::seconds(60));
  attnd::decode_prompt(session, fixture);
  attnd::extend_and_fork(session, fixture);
  attnd::decode_long_context(session, fixture, daemon.cache().layers());
  session.close();
  return 0;
} catch (const std::exception& error) {
  std::fflush(stdout);
  fmt::print(stderr, "attnd-demo: {}\n", error.what());
  return 1;
}
