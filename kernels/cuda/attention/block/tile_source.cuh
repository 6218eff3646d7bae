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

template <typename V>
class TileSource {
 public:
  static constexpr uint32_t kTile = V::kTileTokens;

  ATTND_DEVICE TileSource(const Context& context, const Task& task, uint32_t (&pages)[kTile])
      : context_(context),
        pages_(pages),
        table_(reinterpret_cast<const uint32_t*>(context.arena + task.plan)),
        first_entry_(task.item.table),
        held_{task.item.begin, task.item.end},
        head_(context.pool + context.layout.side_offset(task.step.layer, 0, task.item.head, abi::kKey)) {}

  // Calls `visit` with each tile in hand.
  template <typename Visit>
  ATTND_DEVICE void for_each_tile(Visit visit) {
    start_ = held_.begin / kTile * kTile;
    for (Pages next = fetch_pages(start_); start_ < held_.end; start_ += kTile) {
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

  // Tokens that are not the item's become zeros: their slots may hold NaN, which a weight of 0 would not cancel.
  ATTND_DEVICE void gather(Range range, std::byte* keys, std::byte* values) const {
#pragma unroll 2
    for (uint32_t position = range.begin + lane() / kChunks; position < range.end; position += kLanes / kChunks) {
      const uint32_t to = offset_in_tile(position - start_);
      const std::byte* from = head_ + page_offset(pages_[(position - start_) >> run_shift(context_)]) +
                              context_.layout.slot_offset(position, chunk_byte());
      const bool real = position >= held_.begin && position < held_.end;
      copy_chunk(keys + to, from, real);
      copy_chunk(values + to, from + context_.layout.side_bytes(), real);
    }
  }

  // The same for all of it, from pages under 8 tokens. A lane takes every eighth token, so that only the page varies.
  ATTND_DEVICE void gather_all(std::byte* keys, std::byte* values) const {
    constexpr uint32_t kBatch = 4;  // pages that it looks up at once
    const abi::PoolLayout& layout = context_.layout;
#pragma unroll 1
    for (uint32_t row = lane() / kChunks; row < 8; row += kLanes / kChunks) {
      const std::byte* in_page = head_ + (row & (layout.page_size() - 1)) * kVectorBytes + chunk_byte();
      const uint32_t first_to = offset_in_tile(row);
#pragma unroll
      for (uint32_t first = 0; first < kTile / 8; first += kBatch) {
        uint32_t pages[kBatch];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) pages[i] = pages_[(row + 8 * (first + i)) >> layout.page_shift];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) {
          const uint32_t to = first_to + 8 * (first + i) * kVectorBytes;
          const std::byte* from = in_page + page_offset(pages[i]);
          copy_chunk(keys + to, from, true);
          copy_chunk(values + to, from + layout.side_bytes(), true);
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
    return uint64_t{page} * static_cast<uint32_t>(context_.layout.page_bytes());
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
        pages.ids[i] = __ldcg(table_ + (first_entry_ + (position >> context_.layout.page_shift)));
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
  uint32_t start_;
  uint32_t page_;  // of this lane's run
};

}  // namespace attnd::cuda
