// Guesses each step from the one before it: the same rows in the next layer, or in the next token's first.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "attnd/kernels/abi/command.h"
#include "attnd/runtime/cache/layer_groups.h"

namespace attnd {

class PrefetchHints {
 public:
  explicit PrefetchHints(std::span<const LayerPlace> places) : places_(places), plans_(places.size(), abi::kNone) {}

  // Layers that shared a plan last time are expected to again. Others differ, as a window makes them, and for those the
  // last token's plan names nearly the right tiles.
  abi::Guess after(uint32_t layer, uint32_t plan) {
    const uint32_t last_plan = std::exchange(plans_[layer], plan);
    const uint32_t next = (layer + 1) % plans_.size();
    const bool is_alike =
        places_[next].group == places_[layer].group && (plans_[next] == last_plan || plans_[next] == abi::kNone);
    return {is_alike ? plan : plans_[next], places_[next].index};
  }

  // For when the plans have left the arena.
  void forget() { std::ranges::fill(plans_, abi::kNone); }

 private:
  std::span<const LayerPlace> places_;
  std::vector<uint32_t> plans_;  // by layer: the arena offset of the last
};

}  // namespace attnd
