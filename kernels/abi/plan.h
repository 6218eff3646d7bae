// A plan is the work list of one command: an array of items, then the members that they refer to.
//
// Block b starts at item b and follows `next`. A plan names no layer and no tensor, so a token's layers share one.
#pragma once

#include <cstdint>

namespace attnd::abi {

constexpr uint32_t kNone = ~0U;

// A query is one query head of one token. Those of a row that read the same K/V head are numbered token by token:
// query i is token i / group of the row, and query head `head * group + i % group`.
constexpr uint32_t kNarrowQueries = 64;  // what one warpgroup takes
constexpr uint32_t kWideQueries = 128;   // what two do

enum class Op : uint8_t {
  kNothing,
  // The queries attend to positions [begin, end), as far as causality and the window let each. With `appends`, the
  // item first does as kAppend for its head and those of the positions that are the row's new tokens.
  kAttend,
  // Folds `pieces` partial results of each query, in order. A block's merges come after its other items.
  kMerge,
  // Writes k and v to positions [begin, end) of every head, then does as kRead if the step has k_rd.
  kAppend,
  // Reads positions [begin, end) of every head into k_rd and v_rd.
  kRead,
  // Copies the first page at `table` to the second, in layers [begin, end).
  kCopyPage,
  // Makes the `pieces` SlotCopies at `table`, in layers [begin, end). None writes a slot that a later one reads.
  kCopySlots,
  // Copies bytes [begin, end) of the host's arena to the device's, and applies the `pieces` patches that lie at offset
  // `table` of the host's. Made by `upload_item`, and in no plan.
  kUpload,
  // Stand in for kAttend, and give its queries zeros or NaN. They are for the padding and the bad rows of a caller's
  // pool.
  kZero,
  kPoison,
};

// Whether an attend item's positions are cut as cuts.h says, and what becomes of the pieces. A merge that has
// cuts must do a strict left fold.
enum class Cuts : uint8_t {
  kNone,
  kFolded,  // into one result; they are the first pieces that its queries have
  kApart,   // each gives a partial result, `stride` after the one before
};

// A token whose row shares an item with other rows.
struct Member {
  uint32_t token;  // in the step's tensors
  uint32_t rope_position;
};

struct alignas(16) Item {
  Op op = Op::kNothing;
  bool appends = false;
  uint8_t step = 0;  // which of the command's steps
  Cuts cuts = Cuts::kNone;
  uint32_t next = kNone;  // the block's next item

  // The row.
  uint32_t table = 0;          // position p is in the page at the plan's word table + p / page_size, an int32_t
  uint32_t position = 0;       // of its first token
  uint32_t rope_position = 0;  // likewise
  uint32_t token = 0;          // its first token's index in the step's tensors
  // Rows that share pages read them as one row, whose token i is Member i from this word of the plan on. All its
  // queries see all the item's positions. Its `position` is past them, and `rope_position` and `token` are 0.
  uint32_t members = kNone;
  uint32_t nodes = kNone;  // if its tokens are a tree, the word of the plan where their Nodes start

  uint32_t begin = 0;
  uint32_t end = 0;

  uint32_t head = 0;  // K/V head
  uint32_t first_query = 0;
  uint32_t queries = 0;

  // Scratch is an array of partial results, one a query. kAttend writes its own from `partial` on or, given kNone,
  // the step's outputs. kMerge finds piece p of its query i at partial + p * stride + i, and waits for it. Each
  // partial result that is written is merged, once.
  uint32_t partial = kNone;
  uint32_t pieces = 0;
  uint32_t stride = 0;

  constexpr bool copies() const { return op == Op::kCopyPage || op == Op::kCopySlots; }
  constexpr bool has_row() const { return op != Op::kNothing && !copies(); }
  constexpr bool is_tree() const { return nodes != kNone; }
  constexpr bool is_shared() const { return members != kNone; }
};
static_assert(sizeof(Item) == 64);

// What the planner needs to know of a backend.
struct Geometry {
  uint32_t blocks;                         // thread blocks, or worker threads
  uint32_t tile_tokens;                    // rows are cut at multiples of this
  uint32_t hidden_queries = kWideQueries;  // as many attend to a tile in the time that it takes to arrive
  uint32_t item_queries = kWideQueries;    // the most in an item

  // Partial results that a command may use: each cut between two blocks makes at most two pieces.
  constexpr uint32_t partials() const { return 2 * blocks * item_queries; }
};

}  // namespace attnd::abi
