#include "attnd/runtime/validate.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attnd/common/rounding.h"
#include "attnd/kernels/abi/late_position.h"
#include "attnd/kernels/abi/tree.h"
#include "attnd/runtime/layer.h"

namespace attnd {
namespace {

constexpr size_t kMostNameBytes = 128;

bool is_wire_dtype(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16; }

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

std::optional<SequenceId> find_repeated(std::vector<SequenceId> ids) {
  std::ranges::sort(ids);
  const auto repeated = std::ranges::adjacent_find(ids);
  return repeated == ids.end() ? std::nullopt : std::optional(*repeated);
}

Objection check_layer(uint32_t layer, const CacheConfig& cache) {
  if (layer < cache.layers) return {};
  return malformed("layer is {}, but must be below {}", layer, cache.layers);
}

// What steps and cache reads have in common.
template <typename Call>
Objection check_cache_access(const Call& call, const CacheConfig& cache) {
  if (auto objection = check_layer(call.layer, cache)) return objection;
  if (call.output_dtype != DType::kUnspecified && !is_wire_dtype(call.output_dtype)) {
    return malformed("output_dtype is {}, but must be f32, f16 or bf16", name_of(call.output_dtype));
  }
  if (cache.dtype != DType::kFP8) {
    if (call.cache_scales) return malformed("cache_scales is set, but only fp8 takes it, not {}", name_of(cache.dtype));
    return {};
  }
  if (!call.cache_scales) return malformed("cache_scales is missing, but an fp8 cache needs it");
  for (const auto& [name, scale] : {std::pair('k', call.cache_scales->k), std::pair('v', call.cache_scales->v)}) {
    if (!std::isfinite(scale) || scale <= 0) {
      return malformed("cache_scales.{} is {}, but must be positive and finite", name, scale);
    }
  }
  return {};
}

Objection check_parents(const Row& row, size_t i) {
  if (!row.parents.empty() && row.parents.size() != row.tokens) {
    return malformed("rows[{}].parents has {} values, but the row has {} tokens", i, row.parents.size(), row.tokens);
  }
  for (uint32_t token = 0; token < row.parents.size(); ++token) {
    if (abi::is_parent_of(row.parents[token], token)) continue;
    return malformed("rows[{}].parents[{}] is {}, but must be -1 or an earlier token of the row", i, token,
                     row.parents[token]);
  }
  return {};
}

Objection check_skip(const Row& row, size_t i, const Step& step, const CacheConfig& cache) {
  if (!row.skips) return {};
  const LayerConfig layer = cache.layer(step.layer);
  if (layer.window == 0 && layer.chunk == 0)
    return malformed("rows[{}].skips is set, but layer {} has no window", i, step.layer);
  if (step.q || row.rewind || row.at_end || row.tokens == 0 || row.position % cache.page_size != 0) {
    return malformed("rows[{}].skips is set, so the row must only append, at a position that starts a page", i);
  }
  return {};
}

Objection check_row(const Row& row, size_t i, bool appends, const CacheConfig& cache) {
  if (row.tokens == 0 && (row.rewind || row.page_table || row.rope_position)) {
    return malformed("rows[{}].tokens is 0, but padding must not set rewind, page_table or rope_position", i);
  }
  if (row.rewind && !appends) return malformed("rows[{}].rewind is set, but the step appends nothing", i);
  if (row.at_end && row.position != 0) return malformed("rows[{}].at_end is set, but so is its position", i);
  if (!row.page_table) return {};
  if (row.rewind) return malformed("rows[{}].rewind is set, but the row is in the scheduler's pages", i);
  for (const PageId page : row.page_table->pages) {
    if (page >= cache.scheduler_pages) {
      return malformed("rows[{}].page_table has page {}, but the scheduler has {} pages", i, page,
                       cache.scheduler_pages);
    }
  }
  return {};
}

Objection check_rows(const Step& step, const CacheConfig& cache) {
  std::vector<SequenceId> ids;
  ids.reserve(step.rows.size());
  for (size_t i = 0; i < step.rows.size(); ++i) {
    if (auto objection = check_row(step.rows[i], i, step.k.has_value(), cache)) return objection;
    if (auto objection = first_of(check_parents(step.rows[i], i), check_skip(step.rows[i], i, step, cache)))
      return objection;
    if (step.rows[i].tokens > 0) ids.push_back(step.rows[i].sequence);
  }
  if (const auto id = find_repeated(std::move(ids))) {
    return malformed("rows name sequence {} twice, but a step may have it once", *id);
  }
  return {};
}

Objection check_tensor(char name, const Tensor& tensor, DType dtype, uint64_t tokens, const LayerConfig& layer) {
  const auto [length, heads, dim] = tensor.shape;
  if (!is_wire_dtype(tensor.dtype)) {
    return malformed("{}.dtype is {}, but must be f32, f16 or bf16", name, name_of(tensor.dtype));
  }
  if (tensor.dtype != dtype) {
    return malformed("{}.dtype is {}, but must be {} like the other tensors", name, name_of(tensor.dtype),
                     name_of(dtype));
  }
  if (length != tokens) return malformed("{}.shape[0] is {}, but the rows have {} tokens", name, length, tokens);
  if (name == 'q' ? heads == 0 || heads % layer.kv_heads != 0 : heads != layer.kv_heads) {
    return malformed("{}.shape[1] is {}, but must be {}the cache's {} K/V heads", name, heads,
                     name == 'q' ? "a multiple of " : "", layer.kv_heads);
  }
  if (const uint32_t own = name == 'v' ? layer.v_dim : layer.head_dim; dim != own) {
    return malformed("{}.shape[2] is {}, but {} is {}", name, dim, own == layer.head_dim ? "head_dim" : "v_dim", own);
  }
  return {};
}

Objection check_data(char name, const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  if (tensor->data.size() != bytes_of(tensor)) {
    return malformed("{}.data has {} bytes, but its shape and dtype need {}", name, tensor->data.size(),
                     bytes_of(tensor));
  }
  if (tensor->memory != Memory::kHost && !is_aligned(tensor->data.data())) {
    return malformed("{}.data is read in place, but is not aligned to 16 bytes", name);
  }
  return {};
}

Objection check_tensors(const Step& step, const CacheConfig& cache) {
  const LayerConfig layer = cache.layer(step.layer);
  if (layer.latent && step.v)
    return malformed("v is set, but layer {} is latent: its values are part of its keys", step.layer);
  if (!layer.latent && step.k.has_value() != step.v.has_value())
    return malformed("only one of k and v is set, but they go together");
  if (!step.q && !step.k) return malformed("q, k and v are all missing, but a step must append or attend");
  uint64_t tokens = 0;
  for (const Row& row : step.rows) tokens += row.tokens;
  const DType dtype = (step.q ? step.q : step.k)->dtype;
  for (const auto& [name, tensor] : {std::pair('q', &step.q), std::pair('k', &step.k), std::pair('v', &step.v)}) {
    if (!*tensor) continue;
    if (auto objection = check_tensor(name, **tensor, dtype, tokens, layer)) return objection;
  }
  return {};
}

Objection check_finite(const char* name, std::span<const float> values) {
  const auto bad = std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (bad == values.end()) return {};
  return malformed("options.{} has the value {}, but must be finite", name, *bad);
}

Objection check_options(const Step& step, const CacheConfig& cache) {
  const AttentionOptions& options = step.options;
  const Rope rope = options.rope.value_or(Rope{});
  const float scale = options.scale.value_or(1);
  if (auto objection = check_finite("scale", {&scale, 1})) return objection;
  if (auto objection = check_finite("softcap", {&options.softcap, 1})) return objection;
  if (auto objection = check_finite("sinks", options.sinks)) return objection;
  if (auto objection = check_finite("rope.inv_freq", rope.inv_freq)) return objection;
  if (auto objection = check_finite("rope.magnitude", {&rope.magnitude, 1})) return objection;
  if (options.softcap < 0) return malformed("options.softcap is {}, but must not be negative", options.softcap);
  if (step.q && !options.sinks.empty() && options.sinks.size() != step.q->shape[1]) {
    return malformed("options.sinks has {} values, but q has {} heads", options.sinks.size(), step.q->shape[1]);
  }
  const LayerConfig layer = cache.layer(step.layer);
  if (const uint32_t dims = layer.head_dim - (layer.latent ? layer.v_dim : 0); 2 * rope.inv_freq.size() > dims) {
    return malformed("options.rope.inv_freq has {} pairs, but head_dim{} is {}", rope.inv_freq.size(),
                     layer.latent ? " - v_dim" : "", dims);
  }
  if (options.window != 0 && layer.chunk != 0) {
    return malformed("options.window is set, but layer {} has chunks of {}", step.layer, layer.chunk);
  }
  if (layer.window != 0 && options.window > layer.window) {
    return malformed("options.window is {}, but layer {} keeps a window of only {}", options.window, step.layer,
                     layer.window);
  }
  return {};
}

Objection check_destinations(const Destinations& to, const Outputs& outputs) {
  if (to.memory == Memory::kHost) return malformed("destinations.memory is host, but must be mapped or device");
  const auto check = [](const char* name, std::span<std::byte> span, const std::optional<Tensor>& tensor) -> Objection {
    if (!tensor || (span.size() == bytes_of(tensor) && is_aligned(span.data()))) return {};
    return malformed("destinations.{} has {} bytes, but must have {}, aligned to 16", name, span.size(),
                     bytes_of(tensor));
  };
  if (auto objection = check("out", to.out, outputs.out)) return objection;
  if (auto objection = check("k_rd", to.k_rd, outputs.k_rd)) return objection;
  if (auto objection = check("v_rd", to.v_rd, outputs.v_rd)) return objection;
  return check("lse", to.lse, outputs.lse);
}

Objection check_late_positions(const Step& step, const CacheConfig& cache) {
  const size_t count = step.late_positions->values.size();
  if (count != step.rows.size()) {
    return malformed("late_positions has {} values, but there are {} rows", count, step.rows.size());
  }
  if (!step.q || window_of(cache.layer(step.layer), step.options.window).hides_any())
    return malformed("late_positions needs a step with q and no window");
  for (size_t i = 0; i < count; ++i) {
    const Row& row = step.rows[i];
    if (row.tokens != 1 || row.rope_position) {
      return malformed("rows[{}] must have 1 token and no rope_position, since late_positions is set", i);
    }
  }
  return {};
}

Objection check_limit(const char* what, uint64_t value, const char* limit_name, uint64_t limit) {
  if (value <= limit) return {};
  return refuse(Reason::kOverLimit, "{} is {}, but limits.{} allows {}", what, value, limit_name, limit);
}

Objection check_result_size(const Outputs& outputs, const Limits& limits) {
  const uint64_t bytes =
      bytes_of(outputs.out) + bytes_of(outputs.k_rd) + bytes_of(outputs.v_rd) + bytes_of(outputs.lse);
  return check_limit("the results' size in bytes", bytes, "message_bytes", limits.message_bytes);
}

Objection check_row_limits(const Row& row, const CacheConfig& cache, const Limits& limits) {
  if (row.tokens == 0) return {};
  const uint64_t tokens = row.tokens;
  if (auto over = check_limit("a row's position + tokens", row.position + tokens, "context", limits.context)) {
    return over;
  }
  if (row.rope_position && *row.rope_position + tokens > uint64_t{1} << 32) {
    return refuse(Reason::kOverLimit, "a row's rope_position + tokens is {}, but must not exceed 2^32",
                  *row.rope_position + tokens);
  }
  if (tokens > abi::kMostTreeTokens && abi::branches(row.parents)) {
    return refuse(Reason::kOverLimit, "a row that is a tree has {} tokens, but may have at most {}", tokens,
                  abi::kMostTreeTokens);
  }
  if (!row.page_table) return {};
  return check_limit("a page table's length", row.page_table->keep + row.page_table->pages.size(), "context",
                     divide_up(limits.context, cache.page_size));
}

Objection check_limits(const Step& step, const Outputs& outputs, const CacheConfig& cache, const Limits& limits) {
  const uint32_t tokens = (step.q ? step.q : step.k)->shape[0];
  const uint64_t bytes = bytes_of(step.q) + bytes_of(step.k) + bytes_of(step.v);
  if (auto over = check_limit("the number of rows", step.rows.size(), "rows", limits.rows)) return over;
  if (auto over = check_limit("the number of tokens", tokens, "tokens", limits.tokens)) return over;
  if (auto over = check_limit("q.shape[1]", step.q ? step.q->shape[1] : 0, "q_heads", limits.q_heads)) return over;
  for (const Row& row : step.rows) {
    if (auto over = check_row_limits(row, cache, limits)) return over;
    if (step.late_positions && row.position >= abi::kMostLateContext) {
      return refuse(Reason::kOverLimit, "a row's position is {}, but with late_positions must be below {}",
                    row.position, abi::kMostLateContext);
    }
  }
  if (auto over = check_limit("the tensors' size in bytes", bytes, "message_bytes", limits.message_bytes)) return over;
  return check_result_size(outputs, limits);
}

}  // namespace

uint64_t bytes_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return 0;
  const auto [tokens, heads, dim] = tensor->shape;
  uint64_t bytes = 0;
  const bool overflows =
      __builtin_mul_overflow(uint64_t{tokens} * heads, uint64_t{dim} * size_of(tensor->dtype), &bytes);
  return overflows ? std::numeric_limits<uint64_t>::max() : bytes;
}

Outputs outputs_of(const Step& step, const CacheConfig& cache) {
  if (step.layer >= cache.layers) return {};
  const LayerConfig layer = cache.layer(step.layer);
  const DType dtype = step.output_dtype == DType::kUnspecified ? (step.q ? step.q : step.k)->dtype : step.output_dtype;
  Outputs outputs;
  if (step.q) outputs.out = Tensor{dtype, {step.q->shape[0], step.q->shape[1], layer.v_dim}};
  if (step.q && step.return_lse) outputs.lse = Tensor{DType::kF32, {step.q->shape[0], step.q->shape[1], 1}};
  if (step.k && !step.skip_read_back) outputs.k_rd = Tensor{dtype, step.k->shape};
  if (step.v && !step.skip_read_back) outputs.v_rd = Tensor{dtype, step.v->shape};
  return outputs;
}

Outputs outputs_of(const CacheRead& read, const CacheConfig& cache) {
  const DType dtype = read.output_dtype == DType::kUnspecified ? DType::kF32 : read.output_dtype;
  if (read.layer >= cache.layers) return {};
  const LayerConfig layer = cache.layer(read.layer);
  Outputs outputs{.k_rd = Tensor{dtype, {read.tokens, layer.kv_heads, layer.head_dim}}};
  if (!layer.latent) outputs.v_rd = Tensor{dtype, {read.tokens, layer.kv_heads, layer.v_dim}};
  return outputs;
}

Objection validate(const Step& step, const CacheConfig& cache, const Limits& limits) {
  Objection objection = validate_outline(step, cache, limits);
  for (const auto& [name, tensor] : {std::pair('q', &step.q), std::pair('k', &step.k), std::pair('v', &step.v)}) {
    if (auto found = check_data(name, *tensor)) objection = first_of(objection, found);
  }
  return objection;
}

Objection validate_outline(const Step& step, const CacheConfig& cache, const Limits& limits) {
  if (auto objection = check_cache_access(step, cache)) return objection;
  if (step.q && step.cache_scales && step.cache_scales->as_stored) {
    return malformed("cache_scales.as_stored is set, but the step attends");
  }
  if (auto objection = check_tensors(step, cache)) return objection;
  if (auto objection = check_rows(step, cache)) return objection;
  if (auto objection = check_options(step, cache)) return objection;
  if (step.late_positions) {
    if (auto objection = check_late_positions(step, cache)) return objection;
  }
  const Outputs outputs = outputs_of(step, cache);
  if (step.destinations) {
    if (auto objection = check_destinations(*step.destinations, outputs)) return objection;
  }
  return check_limits(step, outputs, cache, limits);
}

Objection validate_placed(std::span<const Row> rows, const CacheConfig& cache, const Limits& limits) {
  for (const Row& row : rows) {
    if (auto over = check_row_limits(row, cache, limits)) return over;
  }
  return {};
}

Objection validate_placed(const CacheRead& read, const CacheConfig& cache, const Limits& limits) {
  return check_result_size(outputs_of(read, cache), limits);
}

Objection validate(const CacheRead& read, const CacheConfig& cache, const Limits& limits) {
  if (auto objection = check_cache_access(read, cache)) return objection;
  if (read.to_end && read.tokens != 0) return malformed("to_end is set, but so is tokens");
  const uint64_t end = uint64_t{read.position} + read.tokens;
  if (auto over = check_limit("position + tokens", end, "context", limits.context)) return over;
  return check_result_size(outputs_of(read, cache), limits);
}

Objection validate(const Truncation& truncation, const CacheConfig& cache, const Limits& limits) {
  const auto& [layer, sequences, lengths] = truncation;
  if (auto objection = check_layer(layer, cache)) return objection;
  if (lengths.size() != sequences.size()) {
    return malformed("lengths has {} values, but there are {} sequences", lengths.size(), sequences.size());
  }
  return validate_list(sequences, limits);
}

Objection validate_list(std::span<const SequenceId> sequences, const Limits& limits) {
  if (const auto id = find_repeated({sequences.begin(), sequences.end()})) {
    return malformed("sequences has {} twice, but each must differ", *id);
  }
  return check_limit("the number of sequences", sequences.size(), "sequences", limits.sequences);
}

Objection validate(std::span<const KeptPath> paths, const Limits& limits) {
  std::vector<SequenceId> ids;
  uint64_t tokens = 0;
  for (const KeptPath& path : paths) {
    if (std::ranges::adjacent_find(path.tokens, std::greater_equal()) != path.tokens.end()) {
      return malformed("the path of sequence {} has a token that is not after the one before it", path.sequence);
    }
    ids.push_back(path.sequence);
    tokens += path.tokens.size();
  }
  if (const auto id = find_repeated(std::move(ids)))
    return malformed("paths has sequence {} twice, but each must differ", *id);
  return first_of(check_limit("the number of paths", paths.size(), "rows", limits.rows),
                  check_limit("the number of tokens in paths", tokens, "tokens", limits.tokens));
}

Objection validate(std::span<const PageKey> keys, const CacheConfig& cache, const Limits& limits) {
  return check_limit("the number of keys", keys.size(), "context", divide_up(limits.context, cache.page_size));
}

Objection validate_name(std::string_view name) {
  if (name.empty() || name.size() > kMostNameBytes) {
    return malformed("name has {} bytes, but must have 1 to {}", name.size(), kMostNameBytes);
  }
  return {};
}

Objection validate_lease(std::chrono::milliseconds lease) {
  if (lease.count() < 0) return malformed("lease is {} ms, but must not be negative", lease.count());
  return {};
}

Objection validate_fork(std::span<const SequenceId> targets, std::optional<uint32_t> length, const Limits& limits) {
  if (const auto id = find_repeated({targets.begin(), targets.end()})) {
    return malformed("targets has sequence {} twice, but each must differ", *id);
  }
  if (auto over = check_limit("the number of targets", targets.size(), "sequences", limits.sequences)) return over;
  return check_limit("length", length.value_or(0), "context", limits.context);
}

}  // namespace attnd
