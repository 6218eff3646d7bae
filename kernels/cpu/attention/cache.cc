#include "attnd/kernels/cpu/attention/cache.h"

#include <array>
#include <atomic>
#include <cstring>

#include "attnd/kernels/abi/page.h"
#include "attnd/kernels/abi/tree.h"
#include "attnd/kernels/cpu/attention/formats.h"
#include "attnd/kernels/cpu/attention/rope.h"

namespace attnd::cpu {
namespace {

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
      for (uint32_t side = 0; side < task.layout.sides(); ++side)
        visit(Vector{position, head, static_cast<abi::Side>(side), token * task.layout.kv_heads + head});
    }
  }
}

// A vector in F32, and each side's as the cache stores it. An append never writes the padding, which stays zero.
struct Staging {
  std::array<float, abi::kLatentDim> values;
  std::array<uint16_t, abi::kLatentDim> stored[2]{};

  std::byte* bits(abi::Side side) { return reinterpret_cast<std::byte*>(stored[side].data()); }
};

}  // namespace

void append(const Task& task, Range positions, Range heads) {
  const abi::PoolLayout& layout = task.layout;
  Rope rope(task);
  Staging staging;
  for_each_vector(task, positions, heads, [&](const Vector& vector) {
    const auto [position, head, side, index] = vector;
    const std::span values(staging.values.data(), layout.dim(side));
    const DType dtype = task.step.input_dtype;
    const void* from = side == abi::kKey ? task.vector(&abi::Views::k, task.step.k, dtype, side, index)
                                         : task.vector(&abi::Views::v, task.step.v, dtype, side, index);
    load(dtype, from, 0, values);
    if (side == abi::kKey) rope.rotate(abi::depth_of(task.item, position - task.item.position, task.words()), values);
    if (const double scale = task.scale(head, side); scale != 1) {
      for (float& value : values) value = saturate(value / scale);
    }
    if (task.views != nullptr && !layout.packed)
      return store(layout.dtype, task.in_view(position, head, side), 0, values);
    store(layout.dtype, staging.bits(side), 0, values);
    const uint32_t wide = task.slot(position, head, side).write(staging.bits(side));
    if (wide != 0 && task.wide_vectors != nullptr) std::atomic_ref(*task.wide_vectors) += wide;
  });
  if (task.step.k_rd != nullptr) read(task, positions, heads);
}

void read(const Task& task, Range positions, Range heads) {
  const abi::PoolLayout& layout = task.layout;
  Staging staging;
  for_each_vector(task, positions, heads, [&](const Vector& vector) {
    const auto [position, head, side, index] = vector;
    const std::span values(staging.values.data(), layout.dim(side));
    task.slot(position, head, side).read(staging.bits(side));
    load(layout.dtype, staging.bits(side), 0, values);
    if (const double scale = task.scale(head, side); scale != 1) {
      for (float& value : values) value = saturate(value * scale);
    }
    store(task.step.output_dtype, side == abi::kKey ? task.step.k_rd : task.step.v_rd, index * values.size(), values);
  });
}

void copy_page(const Task& task) {
  const uint32_t* pages = task.plan + task.item.table;
  for (uint32_t layer = task.item.begin; layer < task.item.end; ++layer) {
    const auto page = [&](uint32_t id) { return task.pool + task.layout.page_offset(layer, id); };
    std::memcpy(page(pages[1]), page(pages[0]), task.layout.page_bytes());
  }
}

void copy_slots(const Task& task) {
  const abi::PoolLayout& layout = task.layout;
  const std::span copies(reinterpret_cast<const SlotCopy*>(task.plan + task.item.table), task.item.pieces);
  for (uint32_t layer = task.item.begin; layer < task.item.end; ++layer) {
    for (const SlotCopy& copy : copies) {
      const std::byte* from = task.pool + layout.page_offset(layer, copy.pages.from);
      std::byte* to = task.pool + layout.page_offset(layer, copy.pages.to);
      for (uint32_t word = 0; word < layout.slot_words(); ++word)
        std::memcpy(to + layout.word_offset(copy.to_position, word),
                    from + layout.word_offset(copy.from_position, word), 4);
    }
  }
}

}  // namespace attnd::cpu
