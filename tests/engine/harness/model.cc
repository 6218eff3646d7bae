#include "attnd/tests/engine/harness/model.h"

#include <algorithm>

namespace attnd::testing {
namespace {

constexpr Values KeysAndValues::*kSides[] = {&KeysAndValues::k, &KeysAndValues::v};

void replace_from(Values& held, size_t first, std::span<const float> values) {
  held.resize(first);
  held.insert(held.end(), values.begin(), values.end());
}

}  // namespace

void CacheModel::update_table(const TestRow& row) {
  if (!row.pages) return;
  Pages& table = tables_[row.sequence];
  table.resize(row.keep);
  table.insert(table.end(), row.pages->begin(), row.pages->end());
}

void CacheModel::append(const TestRow& row, uint32_t layer, std::span<const float> k, std::span<const float> v) {
  const size_t width = token_width();
  if (!tables_.contains(row.sequence)) {
    KeysAndValues& held = held_.try_emplace(row.sequence, cache_.layers).first->second[layer];
    replace_from(held.k, row.position * width, k);
    replace_from(held.v, row.position * width, v);
    return;
  }
  for (size_t token = 0; token < row.tokens; ++token) {
    const size_t position = row.position + token;
    KeysAndValues& held = page(tables_[row.sequence].at(position / cache_.page_size), layer);
    const size_t slot = position % cache_.page_size;
    std::copy_n(&k[token * width], width, &held.k[slot * width]);
    std::copy_n(&v[token * width], width, &held.v[slot * width]);
  }
}

void CacheModel::fork(SequenceId source, SequenceId target, std::optional<uint32_t> length) {
  held_[target] = held_.at(source);
  if (!length) return;
  for (KeysAndValues& layer : held_[target]) {
    for (const auto side : kSides) (layer.*side).resize(*length * token_width());
  }
}

void CacheModel::release(SequenceId sequence) {
  tables_.erase(sequence);
  held_.erase(sequence);
}

reference::Context CacheModel::context(SequenceId sequence, uint32_t layer) {
  const bool has_table = tables_.contains(sequence);
  if (has_table) {
    for (const auto side : kSides) {
      Values& all = gathered_.*side;
      all.clear();
      for (const PageId id : tables_[sequence]) replace_from(all, all.size(), page(id, layer).*side);
    }
  }
  const KeysAndValues& held = has_table ? gathered_ : held_.at(sequence)[layer];
  return {cache_.kv_heads, cache_.head_dim, held.k, held.v};
}

std::map<SequenceId, std::vector<uint32_t>> CacheModel::extents() const {
  std::map<SequenceId, std::vector<uint32_t>> extents;
  for (const auto& [sequence, table] : tables_)
    extents[sequence].assign(cache_.layers, table.size() * cache_.page_size);
  for (const auto& [sequence, layers] : held_) {
    for (const KeysAndValues& layer : layers) extents[sequence].push_back(layer.k.size() / token_width());
  }
  return extents;
}

KeysAndValues& CacheModel::page(PageId id, uint32_t layer) {
  KeysAndValues& held = pages_[{id, layer}];
  for (const auto side : kSides) (held.*side).resize(cache_.page_size * token_width());  // they start as zeros
  return held;
}

}  // namespace attnd::testing
