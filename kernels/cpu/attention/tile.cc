// Highway compiles this file once for each instruction set, by including it again.
#include "attnd/kernels/cpu/attention/tile.h"

#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attnd/kernels/cpu/attention/tile.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h, which sets the instruction set that these are read for.
#include <hwy/contrib/math/math-inl.h>

#include "attnd/kernels/abi/tree.h"
#include "attnd/kernels/cpu/attention/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Fewer queries than this read the pool directly, a block of them at a time. More share a copy of the tile in F32,
// whose keys are transposed so that a score needs no sum across a register.
constexpr uint32_t kManyQueries = 32;

void score_few(const Task& task, const auto& keys, Range tokens, Range next, Workspace& work) {
  for_each_block(task.item.queries, [&]<size_t kRows>(size_t first) HWY_ATTR {
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      if (!next.empty()) prefetch(task, next.begin++);
      dot<kRows>(work.query(first), keys, token, work.key_width, &work.weights[first * kTileTokens + token],
                 kTileTokens);
    }
  });
}

Dense widen(const auto& vectors, size_t width, Range tokens, Workspace& work) {
  for (size_t token = tokens.begin; token < tokens.end; ++token) {
    for (size_t dim = 0; dim < width; dim += kLanes) {
      hn::Store(vectors.load(token, dim), kFloats, &work.tile[token * width + dim]);
    }
  }
  return {work.tile.data(), width};
}

void score_many(const Task& task, Dense keys, Range tokens, Workspace& work) {
  for (size_t dim = 0; dim < task.layout.head_dim; ++dim) {
    for (size_t token = tokens.begin; token < tokens.end; ++token) {
      work.transposed_keys[dim * kTileTokens + token] = keys.data[token * keys.width + dim];
    }
  }
  const Dense transposed{work.transposed_keys.data(), kTileTokens};
  std::fill_n(work.weights.begin(), task.item.queries * kTileTokens, 0.0F);
  for_each_block(task.item.queries, [&]<size_t kRows>(size_t first) {
    add_product<kRows>(work.query(first), work.key_width, {0, task.layout.head_dim}, transposed,
                       &work.weights[first * kTileTokens], kTileTokens);
  });
}

// Highway's Exp and Tanh turn a NaN into a number, which would hide it from the caller who sent it.
HWY_INLINE Floats keeping_nan(Floats argument, Floats result) {
  return hn::IfThenElse(hn::IsNaN(argument), argument, result);
}

// Turns a query's dot products into scores, masked outside `seen`, and returns the largest.
float finish_scores(const abi::StepArgs& step, Range seen, float* scores) {
  const Floats cap = hn::Set(kFloats, step.softcap);
  const Floats begin = hn::Set(kFloats, static_cast<float>(seen.begin));
  const Floats end = hn::Set(kFloats, static_cast<float>(seen.end));
  Floats token = hn::Iota(kFloats, 0);
  Floats top = hn::Set(kFloats, std::numeric_limits<float>::lowest());
  for (size_t i = 0; i < kTileTokens; i += kLanes, token += hn::Set(kFloats, kLanes)) {
    Floats score = hn::Load(kFloats, scores + i) * hn::Set(kFloats, step.k_scale) * hn::Set(kFloats, step.scale);
    if (step.softcap != 0) score = keeping_nan(score, cap * hn::Tanh(kFloats, score / cap));
    score = hn::IfThenElse(hn::And(token >= begin, token < end), score, hn::Set(kFloats, kMasked));
    top = hn::IfThenElse(score > top, score, top);
    hn::Store(score, kFloats, scores + i);
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, top));
}

// Masks a tree's tokens in the tile at `start`, but for the query's own and its ancestors. Returns the largest score.
float mask_other_branches(const Task& task, size_t query, uint32_t start, float* scores) {
  const abi::Item& item = task.item;
  uint64_t ancestors = 0;
  auto token = static_cast<int32_t>((item.first_query + query) / task.step.group);
  const uint32_t first_seen = task.step.window.first_seen(item.position + abi::depth_of(item, token, task.words()));
  while (token >= 0) {
    const uint32_t at = abi::climb(item, token, first_seen, task.words());
    if (at != abi::kNone && at - start < kTileTokens) ancestors |= uint64_t{1} << (at - start);
  }
  for (uint32_t i = std::max(item.position, start) - start; i < kTileTokens; ++i) {
    if ((ancestors >> i & 1) == 0) scores[i] = kMasked;
  }
  return std::accumulate(scores, scores + kTileTokens, std::numeric_limits<float>::lowest(),
                         [](float top, float score) { return score > top ? score : top; });
}

// Turns a query's dot products into weights, and makes room for them in its mean.
void weigh(const Task& task, uint32_t start, Range seen, size_t query, Workspace& work) {
  float* weights = &work.weights[query * kTileTokens];
  float top = finish_scores(task.step, seen, weights);
  if (task.item.is_tree() && start + kTileTokens > task.item.position)
    top = mask_other_branches(task, query, start, weights);
  Floats sums = hn::Zero(kFloats);
  for (size_t i = 0; i < kTileTokens; i += kLanes) {
    const Floats exponent = hn::Load(kFloats, weights + i) - hn::Set(kFloats, top);
    const Floats weight = keeping_nan(exponent, hn::Exp(kFloats, exponent));
    sums += weight;
    hn::Store(weight, kFloats, weights + i);
  }
  const float sum = hn::GetLane(hn::SumOfLanes(kFloats, sums));
  if (sum == 0) return;
  const Softmax::Shares shares = work.softmaxes[query].join({top, sum});
  multiply(weights, kTileTokens, shares.other / sum);
  multiply(work.mean(query), work.value_width, shares.own);
}

template <size_t kRows>
void add_values(size_t first, const auto& values, Range tokens, Workspace& work) {
  if (tokens.empty()) return;
  add_product<kRows>(&work.weights[first * kTileTokens], kTileTokens, tokens, values, work.mean(first),
                     work.value_width);
}

// Some of a tile's `positions`, counted from the multiple of kTileTokens that it starts at or after.
Range in_tile(Range some, Range positions) {
  const uint32_t start = positions.begin / kTileTokens * kTileTokens;
  return {some.begin - start, some.end - start};
}

// From dot products to updated means.
void accumulate(const Task& task, const auto& values, Range positions, Workspace& work) {
  const auto seen = [&](size_t query) { return in_tile(work.visible[query].within(positions), positions); };
  const uint32_t start = positions.begin / kTileTokens * kTileTokens;
  for (size_t query = 0; query < task.item.queries; ++query) weigh(task, start, seen(query), query, work);

  // A value that a query does not see may be NaN, which a weight of zero would not cancel. So a block's queries go
  // together only if they see the same tokens. Either way, each has the same sums.
  for_each_block(task.item.queries, [&]<size_t kRows>(size_t first) {
    const bool are_alike = task.item.is_tree() ? work.visible[first] == work.visible[first + kRows - 1]
                                               : seen(first) == seen(first + kRows - 1);
    if (are_alike) return add_values<kRows>(first, values, seen(first), work);
    for (size_t query = first; query < first + kRows; ++query) add_values<1>(query, values, seen(query), work);
  });
}

template <typename Stored>
void attend_tile_of(const Task& task, Range positions, Range next, Workspace& work) {
  const Range tokens = in_tile(positions, positions);
  const Vectors<Stored> keys(task, positions, abi::kKey);
  const Vectors<Stored> values(task, positions, abi::kValue);
  if (task.item.queries < kManyQueries) {
    score_few(task, keys, tokens, next, work);
    return accumulate(task, values, positions, work);
  }
  if (task.item.cuts == abi::Cuts::kNone) {
    score_many(task, widen(keys, work.key_width, tokens, work), tokens, work);
  } else {  // the two ways round differently
    score_few(task, widen(keys, work.key_width, tokens, work), tokens, next, work);
  }
  accumulate(task, widen(values, work.value_width, tokens, work), positions, work);
}

void attend_tile(const Task& task, Range positions, Range next, Workspace& work) {
  switch (task.layout.dtype) {
    case DType::kFP8: return attend_tile_of<int8_t>(task, positions, next, work);
    case DType::kF16: return attend_tile_of<hwy::float16_t>(task, positions, next, work);
    default: return attend_tile_of<hwy::bfloat16_t>(task, positions, next, work);
  }
}

const char* vector_target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {

HWY_EXPORT(attend_tile);
HWY_EXPORT(vector_target);

void attend_tile(const Task& task, Range positions, Range next, Workspace& work) {
  HWY_DYNAMIC_DISPATCH(attend_tile)(task, positions, next, work);
}

const char* vector_target() { return HWY_DYNAMIC_DISPATCH(vector_target)(); }

}  // namespace attnd::cpu
#endif
