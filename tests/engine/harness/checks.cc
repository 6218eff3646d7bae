#include "attnd/tests/engine/harness/checks.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "attnd/tests/reference/formats.h"
#include "attnd/tests/reference/random.h"

namespace attnd::testing {
namespace {

using reference::format_of;
using Floats = std::span<const float>;

constexpr size_t kReferenceBudget = 30'000'000;  // products of q and k a row: some 20 ms
constexpr size_t kFewestSamples = 6;
constexpr int kFaultsShown = 8;
// Before it is rounded for the cache, a rotated key may be off by this much of its token's largest element.
constexpr float kRopeSlack = 1e-4F;

bool same(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Says where and how two arrays of [tokens, kv_heads, head_dim] differ, if they do.
std::string difference(const char* name, Floats got, Floats want, const CacheConfig& cache, uint32_t position) {
  if (got.size() != want.size()) return std::string(name) + " has the wrong size\n";
  const size_t first = std::ranges::mismatch(got, want, same).in1 - got.begin();
  if (first == got.size()) return "";
  size_t count = 0;
  for (size_t i = first; i < got.size(); ++i) count += same(got[i], want[i]) ? 0 : 1;
  const size_t vector = first / cache.head_dim;
  std::ostringstream text;
  text << name << ": " << count << " of " << got.size() << " differ, first at position "
       << position + vector / cache.kv_heads << " head " << vector % cache.kv_heads << " dim " << first % cache.head_dim
       << ": got " << got[first] << ", want " << want[first] << '\n';
  return text.str();
}

Values rounded(Floats values, DType dtype) {
  Values result(values.begin(), values.end());
  reference::round_all(result, format_of(dtype));
  return result;
}

// What the cache means once it has stored the values.
Values stored(Values values, DType dtype, float scale) {
  for (float& value : values) value /= scale;
  reference::round_all(values, format_of(dtype));
  return scaled(std::move(values), scale);
}

// "0-3 7" for 0, 1, 2, 3 and 7.
std::string as_ranges(const std::vector<size_t>& rising) {
  std::ostringstream text;
  for (size_t i = 0; i < rising.size() && text.tellp() < 100; ++i) {
    const bool joins_last = i > 0 && rising[i - 1] + 1 == rising[i];
    const bool joins_next = i + 1 < rising.size() && rising[i] + 1 == rising[i + 1];
    if (!joins_last || !joins_next) text << (joins_last ? '-' : ' ') << rising[i];
  }
  return text.str();
}

// Says how one token's results differ from the reference's, if by too much.
std::string token_fault(Floats out, Floats lse, const reference::Attention& want) {
  const size_t heads = want.lse.size();
  const size_t dim = out.size() / heads;
  std::ostringstream text;
  if (const double error = reference::relative_error(out, want.out); error > reference::kTolerance) {
    std::vector<size_t> wrong;
    for (size_t head = 0; head < heads; ++head) {
      const auto wanted = std::span(want.out).subspan(head * dim, dim);
      if (reference::relative_error(out.subspan(head * dim, dim), wanted) > reference::kTolerance)
        wrong.push_back(head);
    }
    const size_t head = wrong.at(0);
    text << " out has error " << error << " in heads" << as_ranges(wrong) << "; head " << head << " got/want:";
    for (const size_t i : {size_t{0}, size_t{1}, dim / 2, dim - 1}) {
      text << " [" << i << "] " << out[head * dim + i] << "/" << want.out[head * dim + i];
    }
    text << ';';
  }
  for (size_t head = 0; head < lse.size(); ++head) {
    if (std::abs(lse[head] - want.lse[head]) <= 2e-2 + 4e-3 * std::abs(want.lse[head])) continue;
    text << " lse of head " << head << " is " << lse[head] << ", want " << want.lse[head];
    break;
  }
  return text.str();
}

// One row of a step, and its share of the step's tensors.
struct RowCheck {
  CacheModel& model;
  const Call& call;
  const Reply& reply;
  const TestRow& row;
  size_t first_token;
  size_t step_tokens;

  Floats share(const Values& tensor, size_t token, size_t count) const {
    const size_t width = tensor.size() / step_tokens;
    return Floats(tensor).subspan((first_token + token) * width, count * width);
  }

  Values rotated(const Values& tensor, size_t token, size_t count) const {
    const Floats plain = share(tensor, token, count);
    Values values(plain.begin(), plain.end());
    const size_t width = values.size() / count;
    const reference::Rope rope{call.options.inv_freq, call.options.interleaved, call.options.magnitude};
    for (size_t i = 0; i < count; ++i) {
      const uint64_t position = row.rope_position.value_or(row.position) + token + i;
      reference::rotate(std::span(values).subspan(i * width, width), model.cache().head_dim, position, rope);
    }
    return values;
  }

  // A rotated key that is all but halfway between two of the cache's values may become either.
  void accept_close_roundings(Values& want, float scale) const {
    const Floats got = share(reply.k_rd, 0, row.tokens);
    for (size_t token = 0; token < row.tokens; ++token) {
      Values low = rotated(call.data.k, token, 1);
      Values high = low;
      const float slack = kRopeSlack * std::max(std::ranges::max(low), -std::ranges::min(low));
      for (float& value : low) value -= slack;
      for (float& value : high) value += slack;
      low = stored(std::move(low), model.cache().dtype, scale);
      high = stored(std::move(high), model.cache().dtype, scale);
      for (size_t i = 0, at = token * low.size(); i < low.size(); ++i, ++at) {
        if (low[i] <= got[at] && got[at] <= high[i]) want[at] = got[at];
      }
    }
  }

  std::string append(CacheScales scales) const {
    const CacheConfig& cache = model.cache();
    const Floats new_v = share(call.data.v, 0, row.tokens);
    const Values v = stored({new_v.begin(), new_v.end()}, cache.dtype, scales.v);
    Values k = stored(rotated(call.data.k, 0, row.tokens), cache.dtype, scales.k);
    if (!call.options.inv_freq.empty() && !call.skip_read_back) accept_close_roundings(k, scales.k);
    model.append(row, call.layer, k, v);
    if (call.skip_read_back) return "";
    return difference("k_rd", share(reply.k_rd, 0, row.tokens), rounded(k, call.result_dtype()), cache, row.position) +
           difference("v_rd", share(reply.v_rd, 0, row.tokens), rounded(v, call.result_dtype()), cache, row.position);
  }

  std::vector<bool> sample() const {
    const uint32_t end = row.position + row.tokens;
    const size_t seen = call.options.window != 0 ? std::min(call.options.window, end) : end;
    const size_t affordable = std::max(kReferenceBudget / (seen * model.token_width() * call.group), kFewestSamples);
    std::vector<bool> chosen(row.tokens, affordable >= row.tokens);
    chosen.front() = chosen.back() = true;
    reference::Random random(end + first_token);
    for (size_t i = 2; i < std::min<size_t>(affordable, row.tokens); ++i) {
      chosen[random.between(0, row.tokens - 1)] = true;
    }
    return chosen;
  }

  std::string attend() const {
    const reference::Context context = model.context(row.sequence, call.layer);
    const reference::Options options{call.options.scale, call.options.window, call.options.softcap, call.options.sinks};
    const std::vector<bool> chosen = sample();
    std::vector<size_t> wrong;
    std::string details;
    for (uint32_t token = 0; token < row.tokens; ++token) {
      const Floats out = share(reply.out, token, 1);
      if (!chosen[token] && std::ranges::all_of(out, [](float value) { return std::isfinite(value); })) continue;
      const auto want = reference::attend(rotated(call.data.q, token, 1), context, row.position + token, options);
      const std::string fault = token_fault(out, share(reply.lse, token, 1), want);
      if (fault.empty()) continue;
      if (wrong.size() < 2) details += "token " + std::to_string(token) + ":" + fault + '\n';
      wrong.push_back(token);
    }
    if (wrong.size() <= 2) return details;
    return details + std::to_string(wrong.size()) + " of " + std::to_string(std::ranges::count(chosen, true)) +
           " compared tokens are wrong:" + as_ranges(wrong) + '\n';
  }
};

}  // namespace

std::string check_step(CacheModel& model, const Rows& rows, const Call& call, CacheScales scales, const Reply& reply) {
  std::vector<RowCheck> checks;
  const size_t step_tokens = tokens_in(rows);
  size_t first_token = 0;
  for (const TestRow& row : rows) {
    if (row.tokens != 0) checks.push_back({model, call, reply, row, first_token, step_tokens});
    model.update_table(row);
    first_token += row.tokens;
  }

  std::string report;
  int faults = 0;
  const auto note = [&](const TestRow& row, const std::string& fault) {
    if (fault.empty() || ++faults > kFaultsShown) return;
    report += "row " + std::to_string(&row - rows.data()) + " " + to_text(row) + "\n" + fault;
  };
  for (const RowCheck& check : checks) {
    if (call.appends()) note(check.row, check.append(scales));
  }
  for (const RowCheck& check : checks) {
    if (call.attends() && !check.row.unchecked) note(check.row, check.attend());
  }
  return faults > kFaultsShown ? report + "and " + std::to_string(faults - kFaultsShown) + " more\n" : report;
}

std::string check_read(CacheModel& model, const CacheRead& read, const Outputs& outputs) {
  const CacheConfig& cache = model.cache();
  const reference::Context context = model.context(read.sequence, read.layer);
  const DType dtype = read.output_dtype != DType::kUnspecified ? read.output_dtype : DType::kF32;
  const auto check = [&](const char* name, const std::optional<Tensor>& got, Floats held) {
    if (!got || got->dtype != dtype || got->shape != std::array{read.tokens, cache.kv_heads, cache.head_dim}) {
      return std::string(name) + " is missing, or has the wrong dtype or shape\n";
    }
    const Floats want = held.subspan(read.position * model.token_width(), read.tokens * model.token_width());
    return difference(name, reference::decode(got->data, format_of(dtype)), rounded(want, dtype), cache, read.position);
  };
  return check("k", outputs.k_rd, context.k) + check("v", outputs.v_rd, context.v);
}

}  // namespace attnd::testing
