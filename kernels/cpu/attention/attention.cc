#include "attnd/kernels/cpu/attention/attention.h"

#include <vector>

#include "attnd/kernels/abi/cuts.h"
#include "attnd/kernels/abi/query.h"
#include "attnd/kernels/cpu/attention/cache.h"
#include "attnd/kernels/cpu/attention/formats.h"
#include "attnd/kernels/cpu/attention/rope.h"

namespace attnd::cpu {
namespace {

abi::Query locate(const Task& task, uint32_t query_of_item) {
  return abi::locate(task.item, query_of_item, task.step.group, task.layout.kv_heads, task.words());
}

void load_queries(const Task& task, Workspace& work) {
  const uint32_t head_dim = task.layout.head_dim;
  const abi::Window window = abi::window_of(task.item, task.step);
  work.key_width = (size_t{head_dim} + 63) / 64 * 64;
  work.value_width = (size_t{task.layout.v_dim} + 63) / 64 * 64;
  std::fill_n(work.queries.begin(), task.item.queries * work.key_width, 0.0F);
  Rope rope(task);
  for (uint32_t i = 0; i < task.item.queries; ++i) {
    const abi::Query query = locate(task, i);
    const DType dtype = task.step.input_dtype;
    load(dtype, task.vector(&abi::Views::q, task.step.q, dtype, abi::kKey, query.index), 0, {work.query(i), head_dim});
    rope.rotate(query.rope_offset, {work.query(i), head_dim});
    const uint32_t token = (task.item.first_query + i) / task.step.group;
    const uint32_t position = task.item.position + abi::depth_of(task.item, token, task.words());
    work.visible[i] = {window.first_seen(position), task.item.position + token + 1};
  }
}

void write_output(const Task& task, uint32_t query_of_item, Softmax softmax, std::span<float> mean) {
  const abi::StepArgs& step = task.step;
  const abi::Query query = locate(task, query_of_item);
  double factor = step.v_scale;
  if (step.has_sinks) factor *= softmax.join({task.sink(query.head), 1}).own;
  for (float& value : mean) value = (factor == 1 ? value : saturate(value * factor)) + 0.0F;  // never -0
  store(step.output_dtype, task.vector(&abi::Views::out, step.out, step.output_dtype, abi::kValue, query.index), 0,
        mean);
  if (step.lse != nullptr) task.lse(query.index) = softmax.log_denominator();
}

// Adds a piece to those before it. An attend item and a merge both use this, to get the same bits.
void fold(Softmax& softmax, std::span<float> mean, Softmax piece_softmax, const float* piece_mean) {
  const Softmax::Shares shares = softmax.join(piece_softmax);
  for (size_t dim = 0; dim < mean.size(); ++dim) mean[dim] = mean[dim] * shares.own + piece_mean[dim] * shares.other;
}

void attend_piece(const Task& task, Range piece, Workspace& work) {
  const uint32_t queries = task.item.queries;
  std::fill_n(work.softmaxes.begin(), queries, Softmax{});
  std::fill_n(work.means.begin(), queries * work.value_width, 0.0F);
  const uint32_t first = std::ranges::min(std::span(work.visible).first(queries), {}, &Range::begin).begin;
  const Range seen = Range{first, work.visible[queries - 1].end}.within(piece);
  const auto tile_from = [&](uint32_t begin) {
    return Range{begin, std::min((begin / kTileTokens + 1) * kTileTokens, seen.end)};
  };
  for (Range tile = tile_from(seen.begin); !tile.empty(); tile = tile_from(tile.end)) {
    attend_tile(task, tile, tile_from(tile.end), work);
  }
}

// Leaves the fold of all the item's pieces where one piece would be.
void attend_folding(const Task& task, Workspace& work) {
  const abi::Item& item = task.item;
  std::vector<Softmax> softmaxes(item.queries);
  std::vector<float> means(item.queries * work.value_width);
  for (uint32_t begin = item.begin; begin < item.end; begin = abi::piece_end(begin)) {
    attend_piece(task, {begin, std::min(abi::piece_end(begin), item.end)}, work);
    for (uint32_t i = 0; i < item.queries; ++i)
      fold(softmaxes[i], {&means[i * work.value_width], task.layout.v_dim}, work.softmaxes[i], work.mean(i));
  }
  std::ranges::copy(softmaxes, work.softmaxes.begin());
  std::ranges::copy(means, work.means.begin());
}

// Writes that one of the item's results.
void write_results(const Task& task, uint32_t result, float* partials, Workspace& work) {
  const abi::Item& item = task.item;
  const uint32_t v_dim = task.layout.v_dim;
  for (uint32_t i = 0; i < item.queries; ++i) {
    if (item.partial == abi::kNone) {
      write_output(task, i, work.softmaxes[i], {work.mean(i), v_dim});
    } else {
      float* partial = partials + (item.partial + result * item.stride + i) * partial_floats(v_dim);
      partial[0] = work.softmaxes[i].max;
      partial[1] = work.softmaxes[i].sum;
      std::copy_n(work.mean(i), v_dim, partial + 2);
    }
  }
}

}  // namespace

void attend(const Task& task, float* partials, Workspace& work) {
  const abi::Item& item = task.item;
  if (item.appends) append(task, {std::max(item.begin, item.position), item.end}, {item.head, item.head + 1});
  load_queries(task, work);
  if (item.cuts != abi::Cuts::kApart) {
    item.cuts == abi::Cuts::kFolded ? attend_folding(task, work) : attend_piece(task, {item.begin, item.end}, work);
    return write_results(task, 0, partials, work);
  }
  for (uint32_t begin = item.begin, result = 0; begin < item.end; begin = abi::piece_end(begin), ++result) {
    attend_piece(task, {begin, std::min(abi::piece_end(begin), item.end)}, work);
    write_results(task, result, partials, work);
  }
}

void fill_output(const Task& task, uint32_t index, float value) {
  const std::vector<float> values(task.layout.v_dim, value);
  store(task.step.output_dtype, task.views->out.at(index), 0, values);
  if (task.step.lse != nullptr) task.lse(index) = value;
}

void fill(const Task& task, float* partials) {
  const abi::Item& item = task.item;
  const float value = item.op == abi::Op::kZero ? 0 : std::numeric_limits<float>::quiet_NaN();
  const size_t floats = partial_floats(task.layout.v_dim);
  for (uint32_t i = 0; i < item.queries; ++i) {
    if (item.partial == abi::kNone) {
      fill_output(task, locate(task, i).index, value);
    } else {
      for (uint32_t result = 0; result < abi::results_of(item); ++result)
        std::fill_n(partials + (item.partial + result * item.stride + i) * floats, floats, value);
    }
  }
}

void merge(const Task& task, const float* partials) {
  const abi::Item& item = task.item;
  std::vector<float> mean(task.layout.v_dim);
  for (uint32_t i = 0; i < item.queries; ++i) {
    Softmax softmax;
    std::ranges::fill(mean, 0.0F);
    for (uint32_t piece = 0; piece < item.pieces; ++piece) {
      const float* partial = partials + (item.partial + piece * item.stride + i) * partial_floats(task.layout.v_dim);
      fold(softmax, mean, {partial[0], partial[1]}, partial + 2);
    }
    write_output(task, i, softmax, mean);
  }
}

}  // namespace attnd::cpu
