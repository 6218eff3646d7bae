// Where in the pool the tokens of an attend item's tiles are, a tile at a time, and how to gather them.
#pragma once

#include "attnd/kernels/cuda/attention/block/prefetched_tiles.cuh"
#include "attnd/kernels/cuda/attention/block/task.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

struct Range {
  uint32_t begin;
  uint32_t end;
};

struct KeyAndValue {
  const std::byte* key;
  const std::byte* value;
};

// Whether whole runs of tokens can be copied in bulk. Otherwise every tile is gathered.
template <typename V>
ATTND_DEVICE bool copies_runs(const Context& context) {
  if constexpr (V::kPacked) return true;
  if constexpr (V::kOnViews) return with_views<V>(context).has_maps;
  return run_tokens(context) >= kShortestRun;
}

template <typename V>
class TileSource {
 public:
  static constexpr uint32_t kTile = V::kTileTokens;

  ATTND_DEVICE TileSource(const Context& context, const Task& task, uint32_t (&pages)[kTile])
      : context_(context), pages_(pages), held_{task.item.begin, task.item.end} {
    if constexpr (V::kOnViews) {
      table_ = task.table;
      first_entry_ = 0;
      head_number_ = task.item.head;
    } else {
      table_ = reinterpret_cast<const uint32_t*>(context.arena + task.plan);
      first_entry_ = task.item.table;
      head_ = context.pool + pool_of<V>(context).side_offset(task.step.layer, 0, task.item.head, abi::kKey);
    }
  }

  // Calls `visit` with each tile in hand.
  template <typename Visit>
  ATTND_DEVICE void for_each_tile(Visit visit) {
    start_ = held_.begin / kTile * kTile;
    for (Pages next = fetch_pages(start_); start_ < held_.end; start_ += kTile) {
      if constexpr (V::kOnViews) keep_in_cache(next);
      page_ = next.ids[0];
      __syncwarp();
#pragma unroll
      for (uint32_t i = 0; i < kTile / kLanes; ++i) pages_[i * kLanes + lane()] = next.ids[i];
      __syncwarp();
      next = fetch_pages(start_ + kTile);  // a tile ahead, to hide the trip to L2
      visit();
    }
  }

  // The rest are of the tile in hand.
  ATTND_DEVICE uint32_t start() const { return start_; }
  ATTND_DEVICE Range held() const { return {max(held_.begin, start_), min(held_.end, start_ + kTile)}; }

  // Where this lane's run starts in the tile, and where its keys are. The run must have 8 tokens or more.
  ATTND_DEVICE uint32_t own_token() const { return lane() << run_shift(context_); }
  ATTND_DEVICE const std::byte* own_keys() const {
    return head_ + page_offset(page_) + ((start_ + own_token()) & (context_.layout.page_size() - 1)) * kVectorBytes;
  }

  // Copies this lane's run to its place in the tile.
  ATTND_DEVICE void copy_run(abi::Side side, std::byte* tile, Barrier& landed, uint64_t policy) const {
    std::byte* to = tile + V::landing_offset(own_token());
    if constexpr (V::kOnViews && V::kPacked) {
      const uint32_t slot = (start_ + own_token()) & (context_.layout.page_size() - 1);
      copy_bulk(to, with_views<V>(context_).views.cache[side].at(page_, slot, head_number_),
                run_tokens(context_) * kVectorBytes, landed, policy);
    } else if constexpr (V::kOnViews) {
      const ViewContext& context = with_views<V>(context_);
      const uint32_t element =
          head_number_ * static_cast<uint32_t>(context.views.cache[side].head_stride / size_of(V::kCache));
      const uint32_t slot = (start_ + own_token()) & (context.layout.page_size() - 1);
      copy_box(to, &context.maps[side], {element, 0, 0, slot / 8, page_}, landed, policy);
    } else {
      copy_bulk(to, own_keys() + side * pool_of<V>(context_).side_bytes(), run_tokens(context_) * kVectorBytes, landed,
                policy);
    }
  }

  // For the tokens that are not the item's: their slots may hold NaN, which a weight of 0 would not cancel.
  ATTND_DEVICE void clear_others(std::byte* keys, std::byte* values) const {
    const Range own = held();
    const uint32_t count = kTile - (own.end - own.begin);
#pragma unroll 2
    for (uint32_t i = lane() / kChunks; i < count; i += kLanes / kChunks) {
      const uint32_t to =
          offset_in_tile((own.end + i) % kTile);  // on from the item's last token, and round to its first
      *reinterpret_cast<uint4*>(keys + to) = *reinterpret_cast<uint4*>(values + to) = {};
    }
  }

  ATTND_DEVICE void gather(Range range, std::byte* keys, std::byte* values) const {
#pragma unroll 2
    for (uint32_t position = range.begin + lane() / kChunks; position < range.end; position += kLanes / kChunks) {
      const uint32_t to = offset_in_tile(position - start_);
      const KeyAndValue from = chunk_at(pages_[(position - start_) >> run_shift(context_)], position);
      copy_chunk(keys + to, from.key, is_stored());
      copy_chunk(values + to, from.value, is_stored());
    }
  }

  // The same for all of it, from pages under 8 tokens. A lane takes every eighth token, so that only the page varies.
  ATTND_DEVICE void gather_all(std::byte* keys, std::byte* values) const {
    constexpr uint32_t kBatch = 4;  // pages that it looks up at once
    const abi::PoolLayout layout = pool_of<V>(context_);
#pragma unroll 1
    for (uint32_t row = lane() / kChunks; row < 8; row += kLanes / kChunks) {
      const KeyAndValue in_page = chunk_in_small_page(row);
      const uint32_t first_to = offset_in_tile(row);
#pragma unroll
      for (uint32_t first = 0; first < kTile / 8; first += kBatch) {
        uint32_t pages[kBatch];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) pages[i] = pages_[(row + 8 * (first + i)) >> layout.page_shift];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) {
          const uint32_t to = first_to + 8 * (first + i) * kVectorBytes;
          const KeyAndValue from = in_page_number(in_page, pages[i]);
          copy_chunk(keys + to, from.key, is_stored());
          copy_chunk(values + to, from.value, is_stored());
        }
      }
    }
  }

 private:
  static constexpr uint32_t kVectorBytes = V::kCacheVectorBytes;
  static constexpr uint32_t kChunks = kVectorBytes / kChunkBytes;

  struct Pages {
    uint32_t ids[kTile / kLanes];
  };

  // Where in a vector this lane's chunk is.
  static ATTND_DEVICE uint32_t chunk_byte() { return lane() % kChunks * kChunkBytes; }

  static ATTND_DEVICE uint32_t offset_in_tile(uint32_t token) {
    return V::kWidens ? token * kVectorBytes + chunk_byte() : abi::swizzled_offset(token, chunk_byte(), kVectorBytes);
  }

  // A page of one layer is at most 1 GiB, so this is one instruction.
  ATTND_DEVICE uint64_t page_offset(uint32_t page) const {
    return uint64_t{page} * static_cast<uint32_t>(pool_of<V>(context_).page_bytes());
  }

  // A caller's vectors have no padding.
  ATTND_DEVICE bool is_stored() const {
    return !V::kOnViews || chunk_byte() < context_.layout.head_dim * size_of(V::kCache);
  }

  // This lane's chunk of the token at `position`.
  ATTND_DEVICE KeyAndValue chunk_at(uint32_t page, uint32_t position) const {
    if constexpr (V::kOnViews) {
      const abi::CacheView(&cache)[2] = with_views<V>(context_).views.cache;
      const uint32_t slot = position & (context_.layout.page_size() - 1);
      return {cache[abi::kKey].at(page, slot, head_number_) + chunk_byte(),
              cache[abi::kValue].at(page, slot, head_number_) + chunk_byte()};
    }
    const std::byte* key = head_ + page_offset(page) + pool_of<V>(context_).slot_offset(position, chunk_byte());
    return {key, key + pool_of<V>(context_).side_bytes()};
  }

  // The same in two steps, for pages under 8 tokens: first as if it were in page 0.
  ATTND_DEVICE KeyAndValue chunk_in_small_page(uint32_t position) const {
    if constexpr (V::kOnViews) return chunk_at(0, position);
    return {head_ + (position & (context_.layout.page_size() - 1)) * kVectorBytes + chunk_byte()};
  }

  ATTND_DEVICE KeyAndValue in_page_number(KeyAndValue first, uint32_t page) const {
    if constexpr (V::kOnViews) {
      const abi::CacheView(&cache)[2] = with_views<V>(context_).views.cache;
      return {first.key + uint64_t{page} * cache[abi::kKey].page_stride,
              first.value + uint64_t{page} * cache[abi::kValue].page_stride};
    }
    const std::byte* key = first.key + page_offset(page);
    return {key, key + pool_of<V>(context_).side_bytes()};
  }

  // As Task::page does. It is apart from the load, which would otherwise be waited for at once.
  ATTND_DEVICE void keep_in_cache(Pages& pages) const {
#pragma unroll
    for (uint32_t& id : pages.ids) id = within_cache<V>(context_, id);
  }

  // The page of each run of the tile at `start`, as far as they are the item's.
  ATTND_DEVICE Pages fetch_pages(uint32_t start) const {
    const uint32_t shift = run_shift(context_);
    Pages pages = {};
#pragma unroll
    for (uint32_t i = 0; i < kTile / kLanes; ++i) {
      if (i * kLanes << shift >= kTile) break;
      const uint32_t position = start + ((i * kLanes + lane()) << shift);
      if (position < min(held_.end, start + kTile) && position + (1 << shift) > held_.begin) {
        pages.ids[i] = __ldcg(table_ + static_cast<int32_t>(first_entry_ + (position >> context_.layout.page_shift)));
      }
    }
    return pages;
  }

  const Context& context_;
  uint32_t (&pages_)[kTile];  // by run
  const uint32_t* table_;
  uint32_t first_entry_;
  Range held_;
  const std::byte* head_;  // the task's keys in page 0
  uint32_t head_number_;   // in its place, on views
  uint32_t start_;
  uint32_t page_;  // of this lane's run
};

}  // namespace attnd::cuda
