// One sequence from a file, in as many steps as it takes.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "attnd/client/attnctl/temporary_session.h"
#include "attnd/client/safetensors.h"

namespace attnd::attnctl {
namespace {

using client::FileError;
using client::Safetensors;

// What the file must meet to be cut into steps. The daemon checks the rest.
void check_input(const std::string& path, const Safetensors& input) {
  for (const char* name : {"q", "k", "v"}) {
    if (!input.tensors.contains(name) && *name == 'v') continue;  // a latent layer has none
    if (!input.tensors.contains(name)) throw FileError(path, fmt::format("it has no tensor named {}", name));
    const auto& shape = input.tensors.at(name).shape();
    if (shape.size() != 3 || std::ranges::count(shape, 0U) > 0) {
      throw FileError(path, fmt::format("{} has shape [{}], but must be [tokens, heads, head_dim], none of them 0",
                                        name, fmt::join(shape, ", ")));
    }
  }
  const auto tokens = [&](const char* name) {
    return input.tensors.at(input.tensors.contains(name) ? name : "k").shape(0);
  };
  if (tokens("k") != tokens("v") || tokens("q") > tokens("k")) {
    throw FileError(path, fmt::format("q, k and v have {}, {} and {} tokens, but k and v must have as many as each "
                                      "other, and no fewer than q",
                                      tokens("q"), tokens("k"), tokens("v")));
  }
}

v1::AttentionOptions attention_options(const RunOptions& options, const Safetensors& input) {
  v1::AttentionOptions attention;
  if (options.scale) attention.set_scale(*options.scale);
  attention.set_window(options.window);
  attention.set_softcap(options.softcap);
  if (input.tensors.contains("sinks")) {
    for (const float sink : client::decode(input.tensors.at("sinks"))) attention.add_sinks(sink);
  }
  return attention;
}

void append(Safetensors& results, const std::string& name, const v1::Tensor& part) {
  const auto [entry, first] = results.tensors.try_emplace(name, part);
  if (first) return;
  v1::Tensor& whole = entry->second;
  whole.set_shape(0, whole.shape(0) + part.shape(0));
  whole.mutable_data()->append(part.data());
}

}  // namespace

Report run(const Daemon& daemon, const RunOptions& options) {
  const Safetensors input = client::read_safetensors(options.input, {"q", "k", "v", "sinks"});
  check_input(options.input, input);
  if (std::error_code absent; std::filesystem::equivalent(options.input, options.output, absent)) {
    throw FileError(options.output, "it is the input, which the results would replace");
  }
  const v1::Tensor& q = input.tensors.at("q");
  const uint32_t tokens = input.tensors.at("k").shape(0);
  const uint32_t first_query = tokens - q.shape(0);  // the tokens before it are only appended

  const TemporarySession temporary(daemon);
  const bool has_v = input.tensors.contains("v");
  if (!has_v && options.layer < temporary.layers().size() && !temporary.layers()[options.layer].latent())
    throw FileError(options.input, "it has no tensor named v");
  const uint32_t chunk = temporary.tokens_a_step(options.chunk, q.shape(1));
  Safetensors results;
  uint64_t steps = 0;
  for (uint32_t position = 0, count = 0; position < tokens; position += count, ++steps) {
    throw_if_interrupted();
    const bool attends = position >= first_query;
    count = std::min(chunk, (attends ? tokens : first_query) - position);
    client::Step step = temporary.new_step(options.layer, options.k_scale, options.v_scale);
    client::add_row(step, 0, position, count);
    *step.mutable_k() = client::slice(input.tensors.at("k"), position, count);
    if (has_v) *step.mutable_v() = client::slice(input.tensors.at("v"), position, count);
    if (attends) {
      *step.mutable_q() = client::slice(q, position - first_query, count);
      *step.mutable_options() = attention_options(options, input);
      step.set_return_lse(true);
    }
    const client::Reply reply = temporary.session().step(step);
    append(results, "k_rd", reply.k_rd());
    if (has_v) append(results, "v_rd", reply.v_rd());
    if (attends) {
      append(results, "out", reply.out());
      append(results, "lse", reply.lse());
    }
  }
  client::write_safetensors(options.output, results);
  return {{"output", options.output}, {"tokens", tokens}, {"queries", q.shape(0)}, {"steps", steps}};
}

}  // namespace attnd::attnctl
