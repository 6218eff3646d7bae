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

  // Where this lane's run starts in the tile, and where it is in attnd's own pool. The run must have 8 tokens or more.
  ATTND_DEVICE uint32_t own_token() const { return lane() << run_shift(context_); }
  ATTND_DEVICE const std::byte* own_run(abi::Side side) const {
    const uint32_t slot = (start_ + own_token()) & (context_.layout.page_size() - 1);
    return head_ + page_offset(page_) + slot * V::cache_bytes(side) + side * pool_of<V>(context_).side_bytes();
  }

  // Copies this lane's run to its place in the tile.
  ATTND_DEVICE void copy_run(abi::Side side, std::byte* tile, Barrier& landed, uint64_t policy) const {
    if (V::cache_bytes(side) == 0) return;
    std::byte* to = tile + V::landing_offset(own_token(), side);
    if constexpr (V::kOnViews && V::kPacked) {
      const uint32_t slot = (start_ + own_token()) & (context_.layout.page_size() - 1);
      copy_bulk(to, with_views<V>(context_).views.cache[side].at(page_, slot, head_number_),
                run_tokens(context_) * V::cache_bytes(side), landed, policy);
    } else if constexpr (V::kOnViews) {
      const ViewContext& context = with_views<V>(context_);
      const uint32_t element =
          head_number_ * static_cast<uint32_t>(context.views.cache[side].head_stride / size_of(V::kCache));
      const uint32_t slot = (start_ + own_token()) & (context.layout.page_size() - 1);
      copy_box(to, &context.maps[side], {element, 0, 0, slot / 8, page_}, landed, policy);
    } else {
      copy_bulk(to, own_run(side), run_tokens(context_) * V::cache_bytes(side), landed, policy);
    }
  }

  // For the tokens that are not the item's: their slots may hold NaN, which a weight of 0 would not cancel.
  ATTND_DEVICE void clear_others(std::byte* keys, std::byte* values) const {
    const Range own = held();
    const uint32_t count = kTile - (own.end - own.begin);
#pragma unroll 2
    for (uint32_t i = lane() / kChunks; i < count; i += kLanes / kChunks) {
      const uint32_t token = (own.end + i) % kTile;  // on from the item's last token, and round to its first
      for_each_chunk([&](abi::Side side, uint32_t byte) {
        *reinterpret_cast<uint4*>((side == abi::kKey ? keys : values) + offset_in_tile(side, token, byte)) = {};
      });
    }
  }

  ATTND_DEVICE void gather(Range range, std::byte* keys, std::byte* values) const {
#pragma unroll 2
    for (uint32_t position = range.begin + lane() / kChunks; position < range.end; position += kLanes / kChunks) {
      const uint32_t page = pages_[(position - start_) >> run_shift(context_)];
      for_each_chunk([&](abi::Side side, uint32_t byte) {
        copy_chunk((side == abi::kKey ? keys : values) + offset_in_tile(side, position - start_, byte),
                   chunk_at(side, page, position, byte), is_stored(side, byte));
      });
    }
  }

  // The same for all of it, from pages under 8 tokens. A lane takes every eighth token, so that only the page varies.
  ATTND_DEVICE void gather_all(std::byte* keys, std::byte* values) const {
    constexpr uint32_t kBatch = kTakesTurns ? 1 : 4;  // pages that it looks up at once
    const abi::PoolLayout layout = pool_of<V>(context_);
#pragma unroll 1
    for (uint32_t row = lane() / kChunks; row < 8; row += kLanes / kChunks) {
      const KeyAndValue in_page = chunk_in_small_page(row);
#pragma unroll
      for (uint32_t first = 0; first < kTile / 8; first += kBatch) {
        uint32_t pages[kBatch];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) pages[i] = pages_[(row + 8 * (first + i)) >> layout.page_shift];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) {
          const KeyAndValue from = in_page_number(in_page, pages[i]);
          for_each_chunk([&](abi::Side side, uint32_t byte) {
            const uint32_t to = offset_in_tile(side, row, byte) + 8 * (first + i) * V::cache_bytes(side);
            copy_chunk((side == abi::kKey ? keys : values) + to,
                       (side == abi::kKey ? from.key : from.value) + (byte - chunk_byte()), is_stored(side, byte));
          });
        }
      }
    }
  }

 private:
  static constexpr uint32_t kChunks = lanes_for(V::kCacheVectorBytes);  // of a token, that are copied at once
  static constexpr bool kTakesTurns = kChunks * kChunkBytes < V::kCacheVectorBytes;

  struct Pages {
    uint32_t ids[kTile / kLanes];
  };

  // Where in a vector this lane's first chunk is.
  static ATTND_DEVICE uint32_t chunk_byte() { return lane() % kChunks * kChunkBytes; }

  // Calls `visit` with the side and the first byte of each of this lane's chunks of a token.
  template <typename Visit>
  static ATTND_DEVICE void for_each_chunk(Visit visit) {
    const uint32_t own = chunk_byte();
#pragma unroll(kTakesTurns ? 1 : 2)
    for (uint32_t first = 0; first < V::cache_bytes(abi::kKey); first += kChunks * kChunkBytes) {
      visit(abi::kKey, first + own);
      if (first + kChunks * kChunkBytes <= V::cache_bytes(abi::kValue)) visit(abi::kValue, first + own);
    }
  }

  static ATTND_DEVICE uint32_t offset_in_tile(abi::Side side, uint32_t token, uint32_t byte) {
    return V::kWidens ? token * V::cache_bytes(side) + byte : abi::swizzled_offset(token, byte, V::cache_bytes(side));
  }

  ATTND_DEVICE uint64_t page_offset(uint32_t page) const { return uint64_t{page} * context_.layout.page_stride; }

  // A caller's vectors have no padding.
  ATTND_DEVICE bool is_stored(abi::Side side, uint32_t byte) const {
    return !V::kOnViews || byte < context_.layout.dim(side) * size_of(V::kCache);
  }

  ATTND_DEVICE const std::byte* chunk_at(abi::Side side, uint32_t page, uint32_t position, uint32_t byte) const {
    const abi::PoolLayout layout = pool_of<V>(context_);
    if constexpr (V::kOnViews) {
      return with_views<V>(context_).views.cache[side].at(page, position & (layout.page_size() - 1), head_number_) +
             byte;
    }
    return head_ + page_offset(page) + layout.slot_offset(position, byte, side) + side * layout.side_bytes();
  }

  // This lane's first chunks in two steps, for pages under 8 tokens: first as if they were in page 0.
  ATTND_DEVICE KeyAndValue chunk_in_small_page(uint32_t position) const {
    if constexpr (V::kOnViews) {
      return {chunk_at(abi::kKey, 0, position, chunk_byte()), chunk_at(abi::kValue, 0, position, chunk_byte())};
    }
    const uint32_t slot = position & (context_.layout.page_size() - 1);
    const std::byte* first = head_ + chunk_byte();
    return {first + slot * V::cache_bytes(abi::kKey), first + slot * V::cache_bytes(abi::kValue)};
  }

  ATTND_DEVICE KeyAndValue in_page_number(KeyAndValue first, uint32_t page) const {
    if constexpr (V::kOnViews) {
      const abi::CacheView(&cache)[2] = with_views<V>(context_).views.cache;
      return {first.key + uint64_t{page} * cache[abi::kKey].page_stride,
              first.value + uint64_t{page} * cache[abi::kValue].page_stride};
    }
    return {first.key + page_offset(page), first.value + page_offset(page) + pool_of<V>(context_).side_bytes()};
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
