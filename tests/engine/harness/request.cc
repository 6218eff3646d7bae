#include "attnd/tests/engine/harness/request.h"

#include <algorithm>
#include <stdexcept>

#include "attnd/tests/reference/formats.h"

namespace attnd::testing {
namespace {

using reference::format_of;

constexpr std::byte kNanByte{0xFF};  // NaN in every format
constexpr size_t kGuardBytes = 512;  // after each tensor that the backend touches in place

Buffer guarded_buffer(Engine& engine, Memory memory, std::vector<std::byte> bytes) {
  bytes.resize(bytes.size() + kGuardBytes, kNanByte);
  Buffer buffer = engine.allocate(memory, bytes.size());
  buffer.write(bytes);
  return buffer;
}

}  // namespace

Request::Request(Engine& engine, const CacheConfig& cache, std::optional<CacheScales> scales, Rows rows, Call call)
    : rows_(std::move(rows)), call_(std::move(call)) {
  for (const TestRow& row : rows_) {
    engine_rows_.push_back({row.sequence, row.position, row.tokens, row.rewind, std::nullopt, row.rope_position});
    if (row.pages) engine_rows_.back().page_table = PageTable{row.keep, *row.pages};
  }
  const Options& options = call_.options;
  step_ = {.layer = call_.layer,
           .rows = engine_rows_,
           .options = {options.scale, options.window, options.softcap, options.sinks},
           .cache_scales = scales,
           .output_dtype = call_.output,
           .skip_read_back = call_.skip_read_back,
           .return_lse = call_.attends() && call_.return_lse};
  if (!options.inv_freq.empty()) step_.options.rope = Rope{options.inv_freq, options.interleaved, options.magnitude};

  const uint32_t tokens = tokens_in(rows_);
  const std::array q_shape = {tokens, cache.kv_heads * call_.group, cache.head_dim};
  const std::array kv_shape = {tokens, cache.kv_heads, cache.head_dim};
  if (call_.attends()) step_.q = place(engine, call_.data.q, q_shape);
  if (call_.appends()) step_.k = place(engine, call_.data.k, kv_shape);
  if (call_.appends()) step_.v = place(engine, call_.data.v, kv_shape);

  const bool reads_back = call_.appends() && !call_.skip_read_back;
  out_ = {"out", call_.attends(), call_.result_dtype(), q_shape};
  k_rd_ = {"k_rd", reads_back, call_.result_dtype(), kv_shape};
  v_rd_ = {"v_rd", reads_back, call_.result_dtype(), kv_shape};
  lse_ = {"lse", step_.return_lse, DType::kF32, {tokens, q_shape[1], 1}};
  if (call_.outputs_in != Memory::kHost) {
    step_.destinations = {call_.outputs_in, make_destination(engine, out_), make_destination(engine, k_rd_),
                          make_destination(engine, v_rd_), make_destination(engine, lse_)};
  }
}

Tensor Request::place(Engine& engine, Values& values, std::array<uint32_t, 3> shape) {
  reference::round_all(values, format_of(call_.input));
  const auto& bytes = host_inputs_.emplace_back(reference::encode(values, format_of(call_.input)));
  if (call_.inputs_in == Memory::kHost) return {call_.input, shape, bytes};
  const Buffer& buffer = input_buffers_.emplace_back(guarded_buffer(engine, call_.inputs_in, bytes));
  return {call_.input, shape, buffer.bytes().first(bytes.size()), call_.inputs_in};
}

std::span<std::byte> Request::make_destination(Engine& engine, Expected& result) const {
  if (!result.present) return {};
  result.destination = guarded_buffer(engine, call_.outputs_in, std::vector(result.bytes(), kNanByte));
  return result.destination.bytes().first(result.bytes());
}

void Request::overwrite_host_inputs() {
  for (auto& bytes : host_inputs_) std::ranges::fill(bytes, kNanByte);
}

Reply Request::unpack(const Outputs& outputs) const {
  return {unpack(out_, outputs.out), unpack(k_rd_, outputs.k_rd), unpack(v_rd_, outputs.v_rd),
          unpack(lse_, outputs.lse), outputs.free_pages};
}

Values Request::unpack(const Expected& expected, const std::optional<Tensor>& tensor) const {
  const auto require = [&](bool holds, const char* fault) {
    if (!holds) throw std::runtime_error(std::string(expected.name) + fault);
  };
  require(tensor.has_value() == expected.present, expected.present ? " is missing" : " was not asked for");
  if (!tensor) return {};
  require(tensor->dtype == expected.dtype, " has the wrong dtype");
  require(tensor->shape == expected.shape && tensor->data.size() == expected.bytes(), " has the wrong shape or size");
  if (call_.outputs_in == Memory::kHost) return reference::decode(tensor->data, format_of(expected.dtype));

  require(tensor->data.data() == expected.destination.bytes().data(), " is not at its destination");
  std::vector<std::byte> bytes(expected.bytes() + kGuardBytes);
  expected.destination.read(bytes);
  require(std::ranges::count(std::span(bytes).last(kGuardBytes), kNanByte) == kGuardBytes, " overran its destination");
  return reference::decode(std::span(bytes).first(expected.bytes()), format_of(expected.dtype));
}

}  // namespace attnd::testing
