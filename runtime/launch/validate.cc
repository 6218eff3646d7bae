#include "attnd/runtime/launch/validate.h"

#include <spdlog/fmt/ranges.h>

#include <bit>
#include <cmath>

#include "attnd/runtime/layer.h"

namespace attnd::ops {
namespace {

// These keep every index of the planner and of the kernel within 32 bits.
constexpr uint32_t kMostHeads = 256;
constexpr uint32_t kMostRows = 1 << 16;
constexpr uint32_t kMostTokens = 1 << 22;

constexpr int64_t kChunkBytes = 16;

LayerConfig shape_of(const Config& config) {
  return {config.kv_heads, config.head_dim, config.v_dim, config.window, config.chunk, config.latent};
}

Objection check_range(const char* name, uint32_t value, uint32_t most) {
  if (value >= 1 && value <= most) return {};
  return malformed("{} is {}, but must be from 1 to {}", name, value, most);
}

template <size_t kRank>
Objection check_view(const char* name, const View<kRank>& view, DType dtype, std::array<int64_t, kRank> shape) {
  if (view.dtype != dtype)
    return malformed("{}.dtype is {}, but must be {}", name, name_of(view.dtype), name_of(dtype));
  if (view.shape != shape) return malformed("{}.shape is {}, but must be {}", name, view.shape, shape);
  if (shape[0] == 0) return {};
  if (view.data == nullptr) return malformed("{} has no memory", name);

  const bool has_vectors = kRank > 2;
  const int64_t alignment = has_vectors ? kChunkBytes : size_of(dtype);
  if (has_vectors && view.strides.back() != 1) {
    return malformed("{}'s strides are {}, but the last must be 1", name, view.strides);
  }
  for (size_t i = 0; i < kRank - has_vectors; ++i) {
    if (shape[i] == 1 || (view.strides[i] >= 0 && view.strides[i] * size_of(dtype) % alignment == 0)) continue;
    return malformed("{}'s strides are {}, but must be multiples of {} bytes", name, view.strides, alignment);
  }
  if (reinterpret_cast<uintptr_t>(view.data) % alignment == 0) return {};
  return malformed("{} starts at {}, but that must be a multiple of {} bytes", name, view.data, alignment);
}

Objection check_packed(const Config& config, DType dtype, const PackedCache& cache) {
  if (Objection objection = validate_packing(config)) return objection;
  if (dtype != DType::kBF16) return malformed("q.dtype is {}, but {}", name_of(dtype), abi::kPackingNeeds);
  if (cache.pages < 1 || cache.pages > INT32_MAX)
    return malformed("cache has {} pages, but must have 1 to {}", cache.pages, INT32_MAX);
  const auto bytes = static_cast<int64_t>(layout_of(config, /*packed=*/true).page_bytes());
  if (cache.page_stride < bytes || cache.page_stride > UINT32_MAX) {
    return malformed("cache's pages are {} bytes apart, but that must be from {} to under 4 GiB", cache.page_stride,
                     bytes);
  }
  return check_view<3>("cache", {cache.data, DType::kFP8, {2, 1, 1}, {cache.page_stride, 1, 1}}, DType::kFP8,
                       {2, 1, 1});
}

Objection check_caches(const Config& config, const Layer& layer) {
  if (layer.packed) return check_packed(config, layer.q.dtype, *layer.packed);
  const DType dtype = layer.k_cache.dtype == DType::kFP8 ? DType::kFP8 : layer.q.dtype;
  const int64_t pages = layer.k_cache.shape[0];
  if (pages < 1 || pages > INT32_MAX) return malformed("k_cache has {} pages, but must have 1 to {}", pages, INT32_MAX);
  const abi::PoolLayout layout = layout_of(config, /*packed=*/false);
  if (Objection objection = validate_dtype(shape_of(config), dtype)) return objection;
  for (uint32_t side = 0; side < layout.sides(); ++side) {
    const auto [name, cache] =
        side == abi::kKey ? std::pair("k_cache", &layer.k_cache) : std::pair("v_cache", &layer.v_cache);
    const uint32_t dim = layout.dim(static_cast<abi::Side>(side));
    if (dim * size_of(dtype) % kChunkBytes != 0) {
      return malformed("{} is {}, but must be a multiple of 16 for an FP8 cache",
                       side == abi::kKey ? "head_dim" : "v_dim", dim);
    }
    if (auto objection = check_view(name, *cache, dtype, {pages, config.page_size, config.kv_heads, dim}))
      return objection;
    const auto is_far = [&, cache = cache](size_t i) {
      return cache->shape[i] > 1 && cache->strides[i] * size_of(dtype) > UINT32_MAX;
    };
    if (is_far(0) || is_far(1)) {
      return malformed("{}'s strides are {}, but pages and slots must be under 4 GiB apart", name, cache->strides);
    }
  }
  return {};
}

Objection check_options(const Config& config, const Layer& layer) {
  if (layer.scale && !std::isfinite(*layer.scale)) return malformed("scale is {}, but must be finite", *layer.scale);
  if (!std::isfinite(layer.softcap) || layer.softcap < 0) {
    return malformed("softcap is {}, but must be finite, and 0 or more", layer.softcap);
  }
  if (layer.sinks && layer.sinks->size() != config.q_heads) {
    return malformed("sinks has {} values, but must have {}", layer.sinks->size(), config.q_heads);
  }
  if (!layer.cache_scales) return {};
  if (layer.packed || layer.k_cache.dtype != DType::kFP8) {
    return malformed("cache_scales is given, but the cache is {} and not FP8", name_of(layer.q.dtype));
  }
  for (const Scale& scale : *layer.cache_scales) {
    if (const size_t count = scale.on_device.size(); count > 1 && count != config.kv_heads) {
      return malformed("one of cache_scales has {} values, but must have 1 or {}", count, config.kv_heads);
    }
    if (!std::isnormal(scale.value) || scale.value < 0) {
      return malformed("one of cache_scales is {}, but must be finite and above 0", scale.value);
    }
  }
  return {};
}

}  // namespace

abi::PoolLayout layout_of(const Config& config, bool packed) {
  return attnd::layout_of(shape_of(config), config.page_size, DType::kBF16, packed);
}

Objection validate_packing(const Config& config) {
  if (layout_of(config, /*packed=*/false).can_pack()) return {};
  return malformed("head_dim is {} and page_size is {}, but {}", config.head_dim, config.page_size, abi::kPackingNeeds);
}

Objection validate(const Config& config) {
  for (const Objection& objection :
       {check_range("q_heads", config.q_heads, kMostHeads), check_range("kv_heads", config.kv_heads, kMostHeads),
        check_range("max_rows", config.max_rows, kMostRows),
        check_range("max_tokens", config.max_tokens, kMostTokens)}) {
    if (objection) return objection;
  }
  if (config.q_heads % config.kv_heads != 0) {
    return malformed("q_heads is {}, but must be a multiple of kv_heads, which is {}", config.q_heads, config.kv_heads);
  }
  if (Objection objection = validate_layer(shape_of(config), /*multiple=*/8)) return objection;
  if (std::has_single_bit(config.page_size) && config.page_size <= 256) return {};
  return malformed("page_size is {}, but must be a power of two up to 256", config.page_size);
}

Objection validate(const Config& config, const Tables& tables) {
  if (tables.rows < 0 || tables.width < 0 || tables.width > INT32_MAX || tables.row_stride < 0) {
    return malformed("page_table is [{}, {}] with a row stride of {}, but those must be from 0 to {}", tables.rows,
                     tables.width, tables.row_stride, INT32_MAX);
  }
  if (tables.rows > 0 && (tables.lengths == nullptr || (tables.page_table == nullptr && tables.width > 0))) {
    return malformed("page_table or lengths has no memory");
  }
  if (tables.rows > config.max_rows) {
    return refuse(Reason::kOverLimit, "page_table has {} rows, but max_rows is {}", tables.rows, config.max_rows);
  }
  if (tables.starts != nullptr || tables.rows <= config.max_tokens) return {};
  return refuse(Reason::kOverLimit, "page_table has {} rows of one token, but max_tokens is {}", tables.rows,
                config.max_tokens);
}

Objection validate(const Config& config, const Layer& layer) {
  const DType dtype = layer.q.dtype;
  const int64_t tokens = layer.q.shape[0];
  if (dtype != DType::kBF16 && dtype != DType::kF16)
    return malformed("q.dtype is {}, but must be f16 or bf16", name_of(dtype));
  if (tokens < 0 || tokens > kMostTokens) {
    return refuse(Reason::kOverLimit, "q has {} tokens, but may have at most {}", tokens, kMostTokens);
  }
  if (config.latent && layer.v) return malformed("v is given, but a latent layer's values are part of its keys");
  if (!config.latent && layer.k.has_value() != layer.v.has_value())
    return malformed("one of k and v is missing, but both or neither must be");
  const uint32_t v_dim = shape_of(config).value_dim();

  const std::array<int64_t, 3> q_shape = {tokens, config.q_heads, config.head_dim};
  const std::array<int64_t, 3> k_shape = {tokens, config.kv_heads, config.head_dim};
  Objection objection = check_view("q", layer.q, dtype, q_shape);
  if (!objection && layer.k) objection = check_view("k", *layer.k, dtype, k_shape);
  if (!objection && layer.v) objection = check_view("v", *layer.v, dtype, {tokens, config.kv_heads, v_dim});
  if (!objection) objection = check_caches(config, layer);
  if (!objection) objection = check_view("out", layer.out, dtype, {tokens, config.q_heads, v_dim});
  if (!objection && layer.lse) objection = check_view("lse", *layer.lse, DType::kF32, {tokens, config.q_heads});
  return objection ? objection : check_options(config, layer);
}

}  // namespace attnd::ops
