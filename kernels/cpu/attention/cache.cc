#include "attnd/kernels/cpu/attention/cache.h"

#include <array>
#include <cstring>
#include <vector>

#include "attnd/kernels/cpu/attention/formats.h"
#include "attnd/kernels/cpu/attention/packing.h"
#include "attnd/kernels/cpu/attention/rope.h"

namespace attnd::cpu {
namespace {

constexpr uint32_t kRunBytes = 16;  // what the pool keeps contiguous

// One key or value.
struct Vector {
  uint32_t position;
  uint32_t head;
  abi::Side side;
  size_t index;  // in the step's tensors
};

void for_each_vector(const Task& task, Range positions, Range heads, auto visit) {
  for (uint32_t position = positions.begin; position < positions.end; ++position) {
    const size_t token = task.item.token + (position - task.item.position);
    for (uint32_t head = heads.begin; head < heads.end; ++head) {
      for (const abi::Side side : {abi::kKey, abi::kValue})
        visit(Vector{position, head, side, token * task.layout.kv_heads + head});
    }
  }
}

// A vector in F32 and as the cache stores it, unswizzled. An append never writes the padding, which stays zero.
struct Staging {
  explicit Staging(const abi::PoolLayout& layout) : values(layout.head_dim) {}

  std::vector<float> values;
  std::array<uint16_t, abi::kMaxHeadDim> stored{};

  uint16_t* run(uint32_t byte) { return &stored[byte / sizeof(uint16_t)]; }
};

}  // namespace

void append(const Task& task, Range positions, Range heads) {
  const abi::PoolLayout& layout = task.layout;
  Rope rope(task);
  Staging staging(layout);
  for_each_vector(task, positions, heads, [&](const Vector& vector) {
    const bool is_key = vector.side == abi::kKey;
    const DType dtype = task.step.input_dtype;
    const void* from = is_key ? task.vector(&abi::Views::k, task.step.k, dtype, vector.index)
                              : task.vector(&abi::Views::v, task.step.v, dtype, vector.index);
    load(dtype, from, 0, staging.values);
    if (is_key) rope.rotate(vector.position - task.item.position, staging.values);
    if (const double scale = task.scale(vector.head, vector.side); scale != 1) {
      for (float& value : staging.values) value = saturate(value / scale);
    }
    if (task.views != nullptr && !layout.packed)
      return store(layout.dtype, task.in_view(vector.position, vector.head, vector.side), 0, staging.values);
    store(layout.dtype, staging.stored.data(), 0, staging.values);
    if (layout.packed) return pack(task, vector.position, vector.head, vector.side, staging.stored.data());
    std::byte* in_page = task.side(vector.position, vector.head, vector.side);
    for (uint32_t byte = 0; byte < layout.vector_bytes(); byte += kRunBytes) {
      std::memcpy(in_page + layout.slot_offset(vector.position, byte), staging.run(byte), kRunBytes);
    }
  });
  if (task.step.k_rd != nullptr) read(task, positions, heads);
}

void read(const Task& task, Range positions, Range heads) {
  const abi::PoolLayout& layout = task.layout;
  Staging staging(layout);
  for_each_vector(task, positions, heads, [&](const Vector& vector) {
    const std::byte* in_page = task.side(vector.position, vector.head, vector.side);
    if (layout.packed)
      restore(task, vector.position, vector.head, vector.side, reinterpret_cast<std::byte*>(staging.run(0)));
    for (uint32_t byte = 0; !layout.packed && byte < layout.vector_bytes(); byte += kRunBytes) {
      std::memcpy(staging.run(byte), in_page + layout.slot_offset(vector.position, byte), kRunBytes);
    }
    load(layout.dtype, staging.stored.data(), 0, staging.values);
    if (const double scale = task.scale(vector.head, vector.side); scale != 1) {
      for (float& value : staging.values) value = saturate(value * scale);
    }
    void* tensor = vector.side == abi::kKey ? task.step.k_rd : task.step.v_rd;
    store(task.step.output_dtype, tensor, vector.index * layout.head_dim, staging.values);
  });
}

void copy_page(const Task& task) {
  const uint32_t* pages = task.plan + task.item.table;
  for (uint32_t layer = task.item.begin; layer < task.item.end; ++layer) {
    const auto page = [&](uint32_t id) { return task.pool + task.layout.side_offset(layer, id, 0, abi::kKey); };
    std::memcpy(page(pages[1]), page(pages[0]), task.layout.page_bytes());
  }
}

}  // namespace attnd::cpu
