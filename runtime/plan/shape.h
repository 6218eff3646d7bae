// A step's shape is all that its plan depends on: the rows, and their pages as they were when it was accepted.
// It has no layer and no tensors, so a token's layers have the same one.
#pragma once

#include <compare>
#include <memory>
#include <vector>

#include "attnd/kernels/abi/tree.h"
#include "attnd/runtime/plan/plan.h"

namespace attnd {

// With neither appends nor queries, the rows are read back.
struct Work {
  bool appends = false;
  uint32_t group = 0;  // query heads a K/V head; 0 if there is no q
  abi::Window window = {};
  bool is_late = false;  // each row's position is only the highest that it may have
  uint8_t layer_group = 0;

  // The first position that the token at `position` touches.
  uint32_t first_seen(uint32_t position) const { return group == 0 ? position : window.first_seen(position); }

  auto operator<=>(const Work&) const = default;
};

struct RowShape {
  uint32_t position = 0;
  uint32_t tokens = 0;
  uint32_t rope_position = 0;
  uint32_t token = 0;  // the first one's index in the step's tensors
  TableRange table;    // the entries that it touches
  bool is_tree = false;

  // The row without the pages that its tokens cannot be in.
  RowShape new_tokens_only(const Work& work, uint32_t page_size) const {
    return work.is_late ? *this : within(position, position + tokens, page_size);
  }

  // The row with only the pages under positions [begin, end).
  RowShape within(uint32_t begin, uint32_t end, uint32_t page_size) const {
    return {position, tokens, rope_position, token, table.part(begin / page_size, (end - 1) / page_size + 1), is_tree};
  }
};

struct StepShape {
  Work work;
  std::vector<RowShape> rows;                      // without the padding
  std::vector<abi::Node> nodes;                    // by token, if any row is a tree; such a step is planned alone
  std::vector<std::shared_ptr<const void>> holds;  // on the rows' tables
  size_t held_entries = 0;
  // Each new token is read by one item alone, which can therefore append it. Otherwise appends get a command first.
  bool appends_inline = false;
  std::vector<Plan> plans;  // for the step by itself; made by the batcher when it first needs them

  uint32_t tokens() const { return rows.empty() ? 0 : rows.back().token + rows.back().tokens; }
};

}  // namespace attnd
