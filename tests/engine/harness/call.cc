#include "attnd/tests/engine/harness/call.h"

#include <cmath>
#include <sstream>

namespace attnd::testing {
namespace {

const char* to_text(Memory memory) {
  return memory == Memory::kHost ? "host" : memory == Memory::kMapped ? "mapped" : "device";
}

}  // namespace

uint32_t tokens_in(const Rows& rows) {
  uint32_t tokens = 0;
  for (const TestRow& row : rows) tokens += row.tokens;
  return tokens;
}

Values operator+(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tokens operator+(Tokens first, const Tokens& second) {
  return {std::move(first.q) + second.q, std::move(first.k) + second.k, std::move(first.v) + second.v};
}

Values scaled(Values values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

Values slice(const Values& values, size_t parts, size_t first, size_t count) {
  const size_t width = values.size() / parts;
  const auto part = std::span(values).subspan(first * width, count * width);
  return {part.begin(), part.end()};
}

Tokens slice(const Tokens& tokens, size_t parts, size_t first, size_t count) {
  return {slice(tokens.q, parts, first, count), slice(tokens.k, parts, first, count),
          slice(tokens.v, parts, first, count)};
}

Values frequencies(uint32_t pairs) {
  Values inv_freq;
  for (uint32_t i = 0; i < pairs; ++i) inv_freq.push_back(static_cast<float>(std::pow(1e-4, 1.0 * i / pairs)));
  return inv_freq;
}

std::string to_text(const TestRow& row) {
  std::ostringstream text;
  text << "{sequence " << row.sequence << ", position " << row.position << ", " << row.tokens << " tokens";
  if (row.rewind) text << ", rewind";
  if (row.pages) text << ", table " << row.keep << "+" << row.pages->size();
  if (row.rope_position) text << ", rope position " << *row.rope_position;
  return text.str() + "}";
}

std::string to_text(const Rows& rows, const Call& call) {
  const Options& options = call.options;
  std::ostringstream text;
  text << (call.appends() ? "append " : "") << (call.attends() ? "attend " : "") << "in layer " << call.layer << ", "
       << rows.size() << " rows, " << tokens_in(rows) << " tokens, group " << call.group << ", "
       << to_text(call.inputs_in) << " " << name_of(call.input) << " to " << to_text(call.outputs_in) << " "
       << name_of(call.result_dtype());
  if (options.scale) text << ", scale " << *options.scale;
  if (options.window != 0) text << ", window " << options.window;
  if (options.softcap != 0) text << ", softcap " << options.softcap;
  if (!options.sinks.empty()) text << ", sinks";
  if (!options.inv_freq.empty()) text << ", rope of " << options.inv_freq.size() << " pairs";
  if (options.interleaved) text << ", interleaved";
  return text.str();
}

}  // namespace attnd::testing
