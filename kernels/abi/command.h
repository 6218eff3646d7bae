// A command is a plan to run and the tensors to run it on.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/abi/plan.h"
#include "attnd/kernels/abi/window.h"

namespace attnd::abi {

// This many commands may be in flight. Each has a slot, with its own scratch.
constexpr uint32_t kCommandSlots = 8;

// Plans and constants lie in an arena, of which the host and the device each have a copy. The host writes its own, and
// sends an upload command before anything refers to the bytes. Offsets into it are multiples of this.
constexpr uint32_t kArenaAlignment = 128;
constexpr uint32_t kArenaBytes = 32U << 20;

// Limits on a step with `staged_tokens`. Few of a larger one's items are cut, so few of its queries are read twice.
constexpr uint32_t kMostStagedQBytes = 2U << 20;
constexpr uint32_t kMostStagedKBytes = 512U << 10;

// One step's tensors and options, with every default filled in. Absent tensors are null; all are 16-byte aligned.
struct StepArgs {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  void* k_rd;
  void* v_rd;
  float* lse;
  const uint32_t* positions;  // late ones, by token; the host has not seen them

  uint16_t layer;  // among those of its layer group
  uint16_t group;  // query heads a K/V head
  Window window;
  float scale;
  float softcap;
  float k_scale;  // 1 unless the cache is FP8
  float v_scale;
  float rope_magnitude;
  uint32_t constants;   // arena offset of `rope_pairs` frequencies and then, with `has_sinks`, a sink a query head
  uint16_t rope_pairs;  // 0: no rotation
  // If not 0, the inputs lie in host memory and have this many tokens. A backend may first copy them to its own.
  uint16_t staged_tokens;
  bool rope_interleaved : 1;
  bool has_sinks : 1;
  uint8_t layer_group;  // the same in all steps of a command
  DType input_dtype;
  DType output_dtype;
};

// The step that is likely to come next. A backend may fetch its first bytes while the ring is empty, or ignore it.
struct Guess {
  uint32_t plan = kNone;  // arena offset
  uint32_t layer = 0;     // as in StepArgs
};

// Adds an entry to a page table that is already in the device's arena. No command has yet needed that word.
struct alignas(8) Patch {
  uint32_t offset;
  uint32_t page;
};

struct alignas(16) Command {
  StepArgs step;  // the items' step 0
  union {
    uint32_t more_steps;  // arena offset of the StepArgs of steps 1 and up
    uint32_t patches;     // of an upload; they follow its bytes
  };
  uint32_t plan;                  // arena offset of the plan, or of the bytes to upload
  uint32_t upload_bytes = kNone;  // unless kNone, the command is an upload and has no plan
  // If not 0, no block starts until the command this many before, and so every earlier one, is complete.
  uint32_t after;
  Guess guess;  // its plan must stay in the arena until a later command is complete
};

// A block's share of an upload.
constexpr Item upload_item(uint32_t offset, uint32_t bytes, uint32_t patches, uint32_t block, uint32_t blocks) {
  const uint32_t share = (bytes / kArenaAlignment + blocks - 1) / blocks * kArenaAlignment;
  const uint32_t patch_share = (patches + blocks - 1) / blocks;
  const uint32_t first_patch = std::min(block * patch_share, patches);
  return {.op = Op::kUpload,
          .table = offset + bytes + first_patch * uint32_t{sizeof(Patch)},
          .begin = offset + std::min(block * share, bytes),
          .end = offset + std::min((block + 1) * share, bytes),
          .pieces = std::min(patch_share, patches - first_patch)};
}

}  // namespace attnd::abi
