// The loader: a warp that keeps the tile rings full. It needs no q, and runs on from one task and command to the next.
#pragma once

#include "attnd/kernels/cuda/block/shared.cuh"
#include "attnd/kernels/cuda/block/throttle.cuh"
#include "attnd/kernels/cuda/ptx/copy.cuh"

namespace attnd::cuda {

template <typename V, typename KeyWriter, typename ValueWriter>
class Loader {
 public:
  ATTND_DEVICE Loader(const Launch& launch, Shared<V>& shared, KeyWriter keys, ValueWriter values)
      : launch_(launch), shared_(shared), keys_(keys), values_(values) {}

  ATTND_DEVICE void run() {
    shared_.queue.read([&](Task& task) {
      if (task.item.op == abi::Op::kAttend) load_tiles(task);
      if (task.ends_command) throttle_.end_command();
    });
  }

 private:
  static constexpr uint32_t kTile = V::kTileTokens;
  static constexpr uint32_t kVectorBytes = V::kCacheVectorBytes;
  // A bulk copy moves a run of tokens: a page, or this many of a larger one. Pages under 8 tokens are gathered.
  static constexpr uint32_t kLongestRun = 32;
  static constexpr uint32_t kShortestRun = 8;

  struct Range {
    uint32_t begin;
    uint32_t end;
  };

  struct Pages {
    uint32_t ids[kTile / kLanes];
  };

  ATTND_DEVICE void load_tiles(Task& task) {
    const abi::Item& item = task.item;
    head_ = launch_.pool + launch_.layout.side_offset(task.step.layer, 0, item.head, abi::kKey);
    start_ = item.begin / kTile * kTile;
    for (Pages pages = fetch_pages(task, start_); start_ < item.end; start_ += kTile) {
      __syncwarp();
#pragma unroll
      for (uint32_t i = 0; i < kTile / kLanes; ++i) shared_.pages[i * kLanes + lane()] = pages.ids[i];
      __syncwarp();
      pages = fetch_pages(task, start_ + kTile);  // a tile ahead, to hide the trip to L2
      load_tile(task);
    }
  }

  // The ids of the pages under the tile at `start`, as far as they are the item's.
  ATTND_DEVICE Pages fetch_pages(const Task& task, uint32_t start) const {
    const uint32_t shift = launch_.layout.page_shift;
    const uint32_t first = task.item.begin >> shift;
    const uint32_t last = (min(task.item.end, start + kTile) - 1) >> shift;
    Pages pages;
#pragma unroll
    for (uint32_t i = 0; i < kTile / kLanes; ++i) {
      const uint32_t entry = (start >> shift) + i * kLanes + lane();
      pages.ids[i] = entry >= first && entry <= last ? task.page(launch_, entry) : 0;
    }
    return pages;
  }

  ATTND_DEVICE void load_tile(Task& task) {
    const abi::Item& item = task.item;
    const uint32_t stop = start_ + kTile;
    const Range held = {max(item.begin, start_), min(item.end, stop)};
    const Range fresh = {item.appends ? min(max(item.position, held.begin), held.end) : held.end, held.end};

    // Whole runs of old tokens go by bulk copy.
    const uint32_t run = min(launch_.layout.page_size(), kLongestRun);
    Range bulk = {(held.begin + run - 1) & -run, fresh.begin & -run};
    if (run < kShortestRun || bulk.end < bulk.begin) bulk = {start_, start_};
    const uint32_t bulk_bytes = (bulk.end - bulk.begin) * kVectorBytes;
    const bool is_whole = bulk_bytes == kTile * kVectorBytes;
    const uint32_t position = bulk.begin + lane() * run;
    const std::byte* from = position < bulk.end ? key_at(position, 0) : nullptr;
    const uint64_t policy = l2_policy(/*read_once=*/task.owner != kBoth);
    const bool goes_slowly = is_whole && start_ == item.begin && would_outrun_q(task);
    const auto copy_runs = [&](const TileToFill& tile, abi::Side side) {
      if (position < bulk.end) {
        copy_bulk(tile.bytes + (position - start_) * kVectorBytes, from + side * launch_.layout.side_bytes(),
                  run * kVectorBytes, tile.full, policy);
      }
      if (is_whole) tile.full.arrive_as_warp_expecting(bulk_bytes);
    };
    const Owner reader = V::kWidens ? kBoth : task.owner;
    const TileToFill keys = keys_.acquire(reader);
    const TileToFill values = values_.acquire(reader);
    if (task.owner != kBoth) throttle_.admit(launch_, task);  // the tensor cores pace a wide item
    copy_runs(keys, abi::kKey);
    if (goes_slowly) keys.full.wait(keys.parity);
    copy_runs(values, abi::kValue);
    goes_slowly ? throttle_.follow(values) : throttle_.follow(keys);
    if (is_whole) return;

    // The rest is gathered, the new tokens last.
    constexpr uint32_t kParts = 4;
#pragma unroll 1
    for (uint32_t part = 0; part < kParts; ++part) {
      const Range range = part == 0   ? Range{start_, bulk.begin}
                          : part == 1 ? Range{bulk.end, fresh.begin}
                          : part == 2 ? Range{fresh.end, stop}
                                      : fresh;
      if (part == 3 && fresh.begin < fresh.end) task.appended.wait(task.parity);
      gather(range, held, keys.bytes, values.bytes);
    }
    keys.full.expect_chunks();
    values.full.expect_chunks();
    keys.full.arrive_as_warp_expecting(bulk_bytes);
    values.full.arrive_as_warp_expecting(bulk_bytes);
  }

  // Staged q queues behind the tiles. Where they are few, they would all be in before it, with every product still to
  // do. So the first tile goes a side at a time.
  static ATTND_DEVICE bool would_outrun_q(const Task& task) {
    constexpr bool kLargeTiles = kTile * kVectorBytes >= 32 << 10;
    return kLargeTiles && task.step.q_on_host && task.item.staged_q != abi::kNone && tiles_of<V>(task.item) <= 4;
  }

  // Tokens that are not `held` become zeros: their slots may hold NaN, which a weight of 0 would not cancel.
  ATTND_DEVICE void gather(Range range, Range held, std::byte* keys, std::byte* values) const {
    constexpr uint32_t kChunks = kVectorBytes / kChunkBytes;
    const uint32_t byte = lane() % kChunks * kChunkBytes;
#pragma unroll 4
    for (uint32_t position = range.begin + lane() / kChunks; position < range.end; position += kLanes / kChunks) {
      const uint32_t token = position - start_;
      const uint32_t to = V::kWidens ? token * kVectorBytes + byte : abi::swizzled_offset(token, byte, kVectorBytes);
      const std::byte* from = key_at(position, byte);
      const bool real = position >= held.begin && position < held.end;
      copy_chunk(keys + to, from, real);
      copy_chunk(values + to, from + launch_.layout.side_bytes(), real);
    }
  }

  ATTND_DEVICE const std::byte* key_at(uint32_t position, uint32_t byte) const {
    const abi::PoolLayout& layout = launch_.layout;
    const uint32_t page = shared_.pages[(position - start_) >> layout.page_shift];
    return head_ + page * layout.page_bytes() + layout.slot_offset(position, byte);
  }

  const Launch& launch_;
  Shared<V>& shared_;
  KeyWriter keys_;
  ValueWriter values_;
  Throttle<V> throttle_;
  const std::byte* head_;  // the task's keys in page 0
  uint32_t start_;         // the first position of the tile in hand
};

template <typename V>
ATTND_DEVICE void run_loader(const Launch& launch, Shared<V>& shared) {
  if constexpr (V::kWidens) {
    Loader(launch, shared, TileWriter(shared.fp8(abi::kKey)), TileWriter(shared.fp8(abi::kValue))).run();
  } else {
    Loader(launch, shared, TileWriter(shared.keys()), TileWriter(shared.values())).run();
  }
}

}  // namespace attnd::cuda
