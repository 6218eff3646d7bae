#include "attnd/runtime/save/pages.h"

#include <cmath>

#include "attnd/common/parallel.h"
#include "attnd/kernels/cpu/attention/slot.h"
#include "attnd/kernels/cpu/host.h"

namespace attnd::save {
namespace {

// Beyond this many, the disk sets the pace.
constexpr uint32_t kMostThreads = 8;

using Bits = std::array<std::byte, abi::kLatentDim * sizeof(uint16_t)>;

// Calls `visit` with each slot in the file's order, its layer, and its offset and size there.
void for_each_slot(const abi::PoolLayout& layout, PagePlace page, auto visit) {
  size_t offset = 0;
  for (uint32_t layer = 0; layer < layout.layers; ++layer) {
    std::byte* first = page.first_layer + layer * page.layer_stride;
    for (uint32_t token = 0; token < layout.page_size(); ++token) {
      for (uint32_t vector = 0; vector < layout.kv_heads * layout.sides(); ++vector) {
        const uint32_t head = layout.latent ? vector : vector / 2;
        const auto side = static_cast<abi::Side>(layout.latent ? 0 : vector % 2);
        const size_t bytes = size_t{layout.dim(side)} * size_of(layout.dtype);
        visit(cpu::Slot{layout, first + layout.side_offset(0, 0, head, side), token, head, side}, layer, offset, bytes);
        offset += bytes;
      }
    }
  }
}

}  // namespace

uint64_t plain_bytes(const abi::PoolLayout& layout) {
  const uint64_t dims = layout.head_dim + (layout.latent ? 0 : layout.v_dim);
  return dims * size_of(layout.dtype) * layout.kv_heads * layout.page_size() * layout.layers;
}

void to_plain(const abi::PoolLayout& layout, PagePlace from, std::span<const uint32_t> tokens, std::byte* to) {
  const bool is_unpadded = layout.is_unpadded();
  Bits bits;
  for_each_slot(layout, from, [&](const cpu::Slot& slot, uint32_t layer, size_t offset, size_t bytes) {
    if (!tokens.empty() && slot.position >= tokens[layer]) {
      std::memset(to + offset, 0, bytes);
      return;
    }
    slot.read(is_unpadded ? to + offset : bits.data());
    if (!is_unpadded) std::memcpy(to + offset, bits.data(), bytes);
  });
}

void from_plain(const abi::PoolLayout& layout, const std::byte* from, PagePlace to) {
  const bool is_unpadded = layout.is_unpadded();
  Bits padded[2] = {};  // by side
  for_each_slot(layout, to, [&](const cpu::Slot& slot, uint32_t /*layer*/, size_t offset, size_t bytes) {
    if (!is_unpadded) std::memcpy(padded[slot.side].data(), from + offset, bytes);
    slot.write(is_unpadded ? from + offset : padded[slot.side].data());
  });
}

Staging::Staging(EngineState& engine)
    : copier_(engine.copier),
      memory_(engine.buffers.allocate(
          Memory::kMapped, std::min(Batch::kBytes, engine.config.cache.bytes + engine.config.cache.host_bytes) +
                               engine.keeper.groups().slab_bytes())) {}

PagePlace Staging::take(uint8_t group) {
  const abi::PoolLayout& layout = copier_.layout(group);
  return {&memory_.bytes()[std::exchange(used_, used_ + layout.page_bytes() * layout.layers)], layout.page_bytes()};
}

void for_each_record(size_t count, const std::function<void(size_t)>& work) {
  static const uint32_t threads = std::min(cpu::usable_cores(), kMostThreads);
  parallel_for(count, work, threads);
}

Fields shape_fields(const CacheConfig& cache) {
  Fields fields;
  fields.add(static_cast<uint32_t>(cache.dtype)).add(cache.page_size).add(cache.layers);
  for (uint32_t number = 0; number < cache.layers; ++number) {
    const auto [kv_heads, head_dim, v_dim, window, chunk, latent] = cache.layer(number);
    fields.add(kv_heads).add(head_dim).add(v_dim).add(window).add(chunk).add(uint32_t{latent});
  }
  return fields;
}

void add_encoding(Fields& fields, const Encoding& encoding) {
  for (const auto& [k_scale, v_scale, rotary] : encoding) fields.add(k_scale).add(v_scale).add(rotary);
}

Encoding take_encoding(FieldReader& fields, uint32_t layers) {
  Encoding encoding(layers);
  for (LayerEncoding& layer : encoding) {
    layer = {fields.take<float>(), fields.take<float>(), fields.take<Rotary>()};
    const auto is_scale = [](float scale) { return std::isfinite(scale) && scale > 0; };
    if (!is_scale(layer.k_scale) || !is_scale(layer.v_scale)) damaged("a scale is not a positive number");
  }
  return encoding;
}

}  // namespace attnd::save
