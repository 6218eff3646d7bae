// A step as a test case writes it: in floats, owning its arrays, with defaults for whatever it does not care about.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "attnd/runtime/step.h"

namespace attnd::testing {

using Values = std::vector<float>;
using Pages = std::vector<PageId>;

struct TestRow {
  SequenceId sequence = 0;
  uint32_t position = 0;
  uint32_t tokens = 1;
  bool rewind = false;
  std::optional<Pages> pages;
  uint32_t keep = 0;
  std::optional<uint32_t> rope_position;
  bool unchecked = false;  // its `out` is not compared with the reference: it holds NaN, or the case checks it
};
using Rows = std::vector<TestRow>;

inline TestRow rewound(SequenceId sequence, uint32_t position, uint32_t tokens = 1) {
  return {.sequence = sequence, .position = position, .tokens = tokens, .rewind = true};
}

inline TestRow paged(SequenceId sequence, uint32_t position, uint32_t tokens, Pages pages, uint32_t keep = 0) {
  return {.sequence = sequence, .position = position, .tokens = tokens, .pages = std::move(pages), .keep = keep};
}

uint32_t tokens_in(const Rows& rows);

// Each is [tokens, heads, head_dim].
struct Tokens {
  Values q;
  Values k;
  Values v;
};

Values operator+(Values first, const Values& second);  // one after the other
Tokens operator+(Tokens first, const Tokens& second);  // likewise
Values scaled(Values values, float factor);
// Parts [first, first + count) of an array of `parts` equal parts.
Values slice(const Values& values, size_t parts, size_t first, size_t count = 1);
Tokens slice(const Tokens& tokens, size_t parts, size_t first, size_t count = 1);

struct Options {
  std::optional<float> scale;
  uint32_t window = 0;
  float softcap = 0;
  Values sinks;
  Values inv_freq;  // empty: no rotation
  bool interleaved = false;
  float magnitude = 1;
};

// The usual rotary frequencies, falling from 1 towards 1 / 10,000.
Values frequencies(uint32_t pairs);

enum class Mode : uint8_t { kBoth, kAppendOnly, kAttendOnly };

struct Call {
  Mode mode = Mode::kBoth;
  uint32_t layer = 0;
  uint32_t group = 4;  // query heads a K/V head
  Tokens data;         // default: drawn at random
  Options options;
  DType input = DType::kUnspecified;  // default: F16 for an F16 cache, else BF16
  DType output = DType::kF32;
  Memory inputs_in = Memory::kHost;
  Memory outputs_in = Memory::kHost;  // anything else means Destinations
  bool skip_read_back = false;
  bool return_lse = true;

  bool appends() const { return mode != Mode::kAttendOnly; }
  bool attends() const { return mode != Mode::kAppendOnly; }
  DType result_dtype() const { return output != DType::kUnspecified ? output : input; }
};

// Results that the step does not have are empty.
struct Reply {
  Values out;
  Values k_rd;
  Values v_rd;
  Values lse;
  uint32_t free_pages = 0;
};

std::string to_text(const TestRow& row);
std::string to_text(const Rows& rows, const Call& call);

}  // namespace attnd::testing
