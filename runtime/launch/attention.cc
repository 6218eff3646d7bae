#include "attnd/runtime/launch/attention.h"

#include <bit>
#include <cmath>

#include "attnd/runtime/launch/device.h"
#include "attnd/runtime/launch/validate.h"
#include "attnd/runtime/layer.h"

namespace attnd::ops {
namespace {

auto on_device(auto call) try { return call(); } catch (const std::runtime_error& error) {
  throw EngineError(error.what());
}

std::unique_ptr<Device> make_device(const Config& config) {
  if (const Objection objection = validate(config)) throw std::invalid_argument(objection->message);
  const abi::PoolLayout layout = layout_of(config, /*packed=*/false);
  const parallel::Limits limits{.kv_heads = config.kv_heads,
                                .group = config.q_heads / config.kv_heads,
                                .page_shift = layout.page_shift,
                                .window = window_of(config.window, config.chunk),
                                .rows = config.max_rows,
                                .tokens = config.max_tokens,
                                .batch_invariant = config.batch_invariant,
                                .may_repeat_appends = config.gpu.has_value(),
                                .item_queries = layout.item_queries()};
  return on_device(
      [&] { return config.gpu ? make_cuda_device(*config.gpu, layout, limits) : make_cpu_device(layout, limits); });
}

// The stride of a dimension of size 1 may be anything, so it is left out.
template <size_t kRank>
uint64_t stride_in_bytes(const View<kRank>& view, size_t dimension) {
  return view.shape[dimension] > 1 ? view.strides[dimension] * size_of(view.dtype) : 0;
}

template <size_t kRank>
abi::TensorView tensor_of(const View<kRank>& view) {
  return {static_cast<std::byte*>(view.data), stride_in_bytes(view, 0), stride_in_bytes(view, 1),
          static_cast<uint32_t>(view.shape[1])};
}

abi::CacheView cache_of(const View<4>& view) {
  return {static_cast<std::byte*>(view.data), stride_in_bytes(view, 2), static_cast<uint32_t>(stride_in_bytes(view, 0)),
          static_cast<uint32_t>(stride_in_bytes(view, 1))};
}

abi::CacheView cache_of(const abi::PoolLayout& layout, const PackedCache& cache, abi::Side side) {
  return {static_cast<std::byte*>(cache.data) + layout.side_offset(0, 0, 0, side),
          layout.side_offset(0, 0, 1, abi::kKey), static_cast<uint32_t>(cache.page_stride), layout.vector_bytes()};
}

abi::Scale scale_of(const Scale& scale) {
  return {scale.on_device.empty() ? nullptr : scale.on_device.data(), scale.on_device.size() > 1, scale.value};
}

abi::Views views_of(const Config& config, const Layer& layer) {
  const auto cache = [&](abi::Side side) {
    return layer.packed ? cache_of(layout_of(config, /*packed=*/true), *layer.packed, side)
                        : cache_of(side == abi::kKey || config.latent ? layer.k_cache : layer.v_cache);
  };
  const std::array<Scale, 2> scales = layer.cache_scales.value_or(std::array<Scale, 2>());
  return {.q = tensor_of(layer.q),
          .k = layer.k ? tensor_of(*layer.k) : abi::TensorView{},
          .v = layer.v ? tensor_of(*layer.v) : abi::TensorView{},
          .out = tensor_of(layer.out),
          .lse = layer.lse ? tensor_of(*layer.lse) : abi::TensorView{},
          .tokens = static_cast<uint32_t>(layer.q.shape[0]),
          .cache = {cache(abi::kKey), cache(abi::kValue)},
          .pages = static_cast<uint32_t>(layer.packed ? layer.packed->pages : layer.k_cache.shape[0]),
          .scales = {scale_of(scales[0]), scale_of(scales[1])},
          .sinks = layer.sinks ? layer.sinks->data() : nullptr};
}

abi::StepArgs step_of(const Config& config, const Layer& layer) {
  return {.k = layer.k ? layer.k->data : nullptr,
          .out = layer.out.data,
          .lse = layer.lse ? static_cast<float*>(layer.lse->data) : nullptr,
          .group = static_cast<uint16_t>(config.q_heads / config.kv_heads),
          .window = window_of(config.window, config.chunk),
          .scale = layer.scale.value_or(1 / std::sqrt(static_cast<float>(config.head_dim))),
          .softcap = layer.softcap,
          .k_scale = 1,
          .v_scale = 1,
          .has_sinks = layer.sinks.has_value(),
          .input_dtype = layer.q.dtype,
          .output_dtype = layer.q.dtype};
}

Result<> outcome_of(abi::Fault fault, const Config& config) {
  const auto [kind, row] = fault;
  switch (kind) {
    case abi::Fault::kNothing: return {};
    case abi::Fault::kStarts:
      return refuse(Reason::kBadPosition,
                    "starts is wrong at row {}: it must rise from 0 to at most max_tokens, which is {}", row,
                    config.max_tokens);
    case abi::Fault::kLength:
      return refuse(Reason::kBadPosition, "lengths[{}] is past the end of its page table, or less than its new tokens",
                    row);
    case abi::Fault::kParents:
      return malformed(
          "parents is wrong in row {}: each token needs -1 or an earlier token of its row, and a row that "
          "branches may have at most {} tokens",
          row, abi::kMostTreeTokens);
    case abi::Fault::kPage:
      return refuse(Reason::kBadPosition, "page_table[{}] has a page that is outside the cache", row);
    default: return refuse(Reason::kBadPosition, "q has fewer tokens than were planned");
  }
}

}  // namespace

Attention::Attention(const Config& config) : config_(config), device_(make_device(config)) {}

Attention::Attention(Attention&&) noexcept = default;

Attention::~Attention() {
  if (fork_guard_.is_inherited()) std::ignore = device_.release();
}

Device& Attention::device() const {
  if (fork_guard_.is_inherited())
    throw EngineError("this Attention belongs to the process that forked this one: make a new one");
  return *device_;
}

Result<> Attention::plan(const Tables& tables, CudaStream stream) {
  if (Objection objection = validate(config_, tables)) return *std::move(objection);
  if (const uint32_t most = device().limits().most_width(); tables.width > most) {
    return refuse(Reason::kOverLimit, "page_table is {} wide, but max_rows and max_tokens allow {}", tables.width,
                  most);
  }
  const parallel::Tables checked{.table = reinterpret_cast<const uint32_t*>(tables.page_table),
                                 .stride = static_cast<uint64_t>(tables.row_stride),
                                 .rows = static_cast<uint32_t>(tables.rows),
                                 .width = static_cast<uint32_t>(tables.width),
                                 .lengths = tables.lengths,
                                 .starts = reinterpret_cast<const uint32_t*>(tables.starts),
                                 .parents = tables.parents};
  on_device([&] { device().plan(checked, stream); });
  ++plans_;
  return config_.gpu ? Result<>() : check(stream);
}

Result<> Attention::run(const Layer& layer, CudaStream stream) {
  if (Objection objection = validate(config_, layer)) return *std::move(objection);
  const abi::CacheFormat format = {layer.packed ? DType::kBF16 : layer.k_cache.dtype, layer.packed.has_value()};
  on_device([&] { device().run(views_of(config_, layer), step_of(config_, layer), format, stream); });
  return config_.gpu ? Result<>() : check(stream);
}

Result<uint32_t> Attention::packed_page_bytes() const {
  if (Objection objection = validate_packing(config_)) return *std::move(objection);
  return static_cast<uint32_t>(layout_of(config_, /*packed=*/true).page_bytes());
}

Result<> Attention::check(CudaStream stream) {
  return outcome_of(on_device([&] { return device().take_fault(stream); }), config_);
}

}  // namespace attnd::ops
