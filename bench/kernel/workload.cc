#include "attnd/bench/kernel/workload.h"

#include <cmath>
#include <map>
#include <stdexcept>
#include <utility>

#include "attnd/common/parallel.h"
#include "attnd/tests/reference/formats.h"
#include "attnd/tests/reference/random.h"

namespace attnd::bench {
namespace {

// A history is written in pieces of this size, each from anywhere in a block of noise twice as large.
constexpr size_t kPieceBytes = 8U << 20;
constexpr size_t kAlignment = 16;
constexpr float kDeviation = 0.5F;  // of keys and values

std::span<const std::byte> noise_in(DType dtype) {
  static std::map<DType, Bytes> blocks;
  Bytes& block = blocks[dtype];
  if (block.empty()) {
    block = reference::encode(reference::Random(0).normal(2 * kPieceBytes / size_of(dtype), kDeviation),
                              reference::format_of(dtype));
  }
  return block;
}

// Each query leans towards its own token's key, by the same score at any head dim. The softmax is then peaked, and both
// the new token and the history count in the result.
Qkv<Bytes> make_inputs(const Case& shape, uint64_t seed) {
  constexpr size_t kBatch = 32;
  const size_t tokens = shape.tokens();
  const size_t dim = shape.head_dim;
  const float lean = 3.5F * std::sqrt(128.0F / static_cast<float>(dim));
  const Qkv<size_t> widths = {shape.q_heads * dim, shape.kv_heads * dim, shape.kv_heads * dim};

  Qkv<Bytes> inputs;
  for (const Part part : {kQ, kK, kV}) inputs[part].resize(tokens * widths[part] * size_of(shape.dtype));
  parallel_for((tokens + kBatch - 1) / kBatch, [&](size_t batch) {
    reference::Random random(seed << 32 | batch);
    const size_t count = std::min(kBatch, tokens - batch * kBatch);
    Qkv<std::vector<float>> values;
    for (const Part part : {kQ, kK, kV}) {
      values[part] = random.normal(count * widths[part], part == kQ ? 3 : kDeviation);
    }
    for (size_t head = 0; head < count * shape.q_heads; ++head) {
      const float* key = &values[kK][head / (shape.q_heads / shape.kv_heads) * dim];
      for (size_t i = 0; i < dim; ++i) values[kQ][head * dim + i] += lean * key[i];
    }
    for (const Part part : {kQ, kK, kV}) {
      std::ranges::copy(reference::encode(values[part], reference::format_of(shape.dtype)),
                        &inputs[part][batch * kBatch * widths[part] * size_of(shape.dtype)]);
    }
  });
  return inputs;
}

uint32_t pages_for(const Case& shape, uint32_t tokens) { return (tokens + shape.page_size - 1) / shape.page_size; }

std::vector<std::vector<PageId>> shuffled_tables(const Case& shape, uint32_t pool_pages) {
  const std::vector<PageId> order = reference::Random(0).permutation(pool_pages);
  const auto shared_end = order.begin() + pages_for(shape, shape.shared);
  auto next = shared_end;
  std::vector<std::vector<PageId>> tables;
  for (const RowShape& row : shape.rows) {
    std::vector<PageId>& table = tables.emplace_back(order.begin(), shared_end);
    while (table.size() < pages_for(shape, row.context)) table.push_back(*next++);
  }
  return tables;
}

}  // namespace

CacheConfig cache_layout(const Case& shape) {
  return {shape.layers(), shape.kv_heads, shape.head_dim, shape.cache_dtype(), shape.page_size, 0, 0, 0, shape.packed};
}

Workload::Workload(Case shape, uint32_t pool_pages)
    : shape_(std::move(shape)), cache_(cache_layout(shape_)), noise_(noise_in(shape_.dtype)) {
  uint32_t tokens = 0;
  uint32_t needed = pages_for(shape_, shape_.shared);
  for (const RowShape& row : shape_.rows) {
    rows_.push_back({.sequence = rows_.size(), .position = row.position(), .tokens = row.tokens});
    first_tokens_.push_back(std::exchange(tokens, tokens + row.tokens));
    needed += pages_for(shape_, row.context - shape_.shared);
  }
  if (pool_pages != 0 && pool_pages < needed) {
    throw std::runtime_error("the rows need " + std::to_string(needed) + " pages, and the pool has " +
                             std::to_string(pool_pages));
  }
  cache_.pages = cache_.scheduler_pages = std::max(needed, pool_pages);
  tables_ = shuffled_tables(shape_, cache_.pages);

  inputs_.push_back(make_inputs(shape_, 1));
  // An extend's inputs run to hundreds of megabytes, and are never rewritten by the host.
  if (!shape_.compute_bound) inputs_.push_back(make_inputs(shape_, 2));
}

void Workload::load_histories(const std::function<void(const Step&)>& send) const {
  for (uint32_t row = 0; row < rows_.size(); ++row) {
    std::optional<PageTable> table = PageTable{.pages = tables_[row]};
    for (uint32_t layer = 0; layer < cache_.layers; ++layer) {
      for (uint32_t position = row == 0 ? 0 : shape_.shared; position < rows_[row].position;) {
        const uint32_t end = position < shape_.shared ? shape_.shared : rows_[row].position;
        const uint32_t tokens = std::min(end - position, piece_tokens() - position % piece_tokens());
        const Row piece = {
            .sequence = row, .position = position, .tokens = tokens, .page_table = std::exchange(table, std::nullopt)};
        const auto cut = [&](Part part) {
          return history(layer, row, position, part).first(tokens * token_bytes(part));
        };
        Step step = append_step(layer, {&piece, 1}, cut(kK), cut(kV));
        step.skip_read_back = true;
        send(step);
        position += tokens;
      }
    }
  }
}

Turn Workload::turn(uint64_t step) const {
  const auto layer = static_cast<uint32_t>(step % cache_.layers);
  return {layer, static_cast<uint32_t>((step / cache_.layers + layer) % inputs_.size())};
}

Step Workload::step(Turn turn) const {
  const Qkv<Bytes>& input = inputs_[turn.input];
  Step step = append_step(turn.layer, rows_, input[kK], input[kV]);
  step.q = tensor(kQ, input[kQ]);
  step.options.window = shape_.window;
  return step;
}

Step Workload::step_of_row(Turn turn, uint32_t row) const {
  Step own = step(turn);
  own.rows = own.rows.subspan(row, 1);
  const auto cut = [&](Part part, const Tensor& all) {
    return tensor(part, all.data.subspan(first_token(row) * token_bytes(part), rows_[row].tokens * token_bytes(part)));
  };
  own.q = cut(kQ, *own.q);
  own.k = cut(kK, *own.k);
  own.v = cut(kV, *own.v);
  return own;
}

std::span<const std::byte> Workload::token(Turn turn, uint32_t row, uint32_t position, Part part) const {
  const size_t size = token_bytes(part);
  if (position < rows_[row].position) return history(turn.layer, row, position, part).first(size);
  return std::span(inputs_[turn.input][part]).subspan((first_token(row) + position - rows_[row].position) * size, size);
}

size_t Workload::token_bytes(Part part) const {
  return size_t{part == kQ ? shape_.q_heads : shape_.kv_heads} * shape_.head_dim * size_of(shape_.dtype);
}

uint32_t Workload::piece_tokens() const { return static_cast<uint32_t>(kPieceBytes / token_bytes(kK)); }

// The noise from this token on. It is the row's up to the end of the token's piece.
std::span<const std::byte> Workload::history(uint32_t layer, uint32_t row, uint32_t position, Part part) const {
  const uint64_t owner = position < shape_.shared ? 0 : row;
  reference::Random random(uint64_t{layer} << 48 | owner << 32 | uint64_t{position / piece_tokens()} << 2 | part);
  const size_t piece = random.bits() % (kPieceBytes / kAlignment) * kAlignment;
  return noise_.subspan(piece + position % piece_tokens() * token_bytes(part));
}

Tensor Workload::tensor(Part part, std::span<const std::byte> data) const {
  const auto tokens = static_cast<uint32_t>(data.size() / token_bytes(part));
  return {shape_.dtype, {tokens, part == kQ ? shape_.q_heads : shape_.kv_heads, shape_.head_dim}, data};
}

Step Workload::append_step(uint32_t layer, std::span<const Row> rows, std::span<const std::byte> k,
                           std::span<const std::byte> v) const {
  Step step = {.layer = layer, .rows = rows, .k = tensor(kK, k), .v = tensor(kV, v)};
  if (shape_.fp8) step.cache_scales = kScales;
  return step;
}

}  // namespace attnd::bench
