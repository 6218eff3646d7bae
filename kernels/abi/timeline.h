// When the last command passed each stage in the kernel, for finding where a step's time goes.
#pragma once

#include <array>
#include <cstdint>

namespace attnd::abi {

// Each is the time at which the last block got there.
enum Moment : uint8_t {
  kPosted,        // the block's first item is a task
  kQueriesIn,     // that item's q is in shared memory
  kFirstKeysIn,   // and so is its first tile of keys
  kStreamed,      // the block's last tile is summed
  kMerged,        // its last merge has every piece
  kAcknowledged,  // the outputs are on their way, and the acknowledgement behind them
  kMoments,
};

// In nanoseconds of the GPU's clock. A moment that the command did not have is left from an earlier one.
using Timeline = std::array<uint64_t, kMoments>;

}  // namespace attnd::abi
