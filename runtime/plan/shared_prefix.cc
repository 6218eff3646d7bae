#include "attnd/runtime/plan/shared_prefix.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "attnd/kernels/abi/command.h"

namespace attnd {
namespace {

// Sharing costs a merge, which a shorter run of tiles, or a smaller part of a row, does not pay for.
constexpr uint32_t kLeastSharedTiles = 2;
constexpr uint32_t kLeastSharedPart = 16;  // one in this many
// A prefix tree's tables go in one plan.
constexpr size_t kMostPages = abi::kArenaBytes / 2 / sizeof(PageId);

struct Candidate {
  const RowShape* row;
  KvSplit split;
  uint32_t shared_end = 0;  // how far it can read with the candidate before it; 0 if that is not worth doing
};

class Finder {
 public:
  Finder(const StepShape& step, const PlannerConfig& config) : work_(step.work), config_(config) {
    for (const RowShape& row : step.rows) {
      if (!can_share(row)) continue;
      candidates_.push_back({&row, config.split_of(work_.first_seen(row.position), row.position + row.tokens)});
    }
    // Any order of the pages' bytes puts the rows with a common prefix next to each other.
    std::ranges::stable_sort(candidates_, {}, [this](const Candidate& candidate) {
      const std::span<const PageId> pages = candidate.row->table.pages;
      return std::pair(cut_alike(candidate),
                       std::string_view(reinterpret_cast<const char*>(pages.data()), pages.size_bytes()));
    });
    for (size_t i = 1; i < candidates_.size(); ++i) {
      candidates_[i].shared_end = shared_end(candidates_[i - 1], candidates_[i]);
    }
  }

  std::vector<PrefixTree> trees() const {
    std::vector<PrefixTree> trees;
    for (std::span<const Candidate> rest = candidates_; !rest.empty();) {
      const auto sharers = rest.first(tree_size(rest));
      rest = rest.subspan(sharers.size());
      if (sharers.size() == 1) continue;
      PrefixTree& tree = trees.emplace_back();
      grow(tree, sharers, sharers[0].split.begin(), 1);
    }
    return trees;
  }

 private:
  // Under batch invariance, a longer row might be computed in another way alone.
  bool can_share(const RowShape& row) const {
    if (work_.is_late || (config_.batch_invariant && row.tokens > 1)) return false;
    return row.tokens * work_.group <= abi::kNarrowQueries &&
           work_.first_seen(row.position) == work_.first_seen(row.position + row.tokens - 1);
  }

  // Equal for rows whose cuts are the same, as far as the shorter goes.
  std::pair<uint32_t, uint32_t> cut_alike(const Candidate& candidate) const {
    return {candidate.split.begin(), config_.batch_invariant ? candidate.split.tiles() : 0};
  }

  bool is_worth_sharing(uint32_t begin, uint32_t end) const {
    return end - begin >= kLeastSharedTiles * config_.geometry.tile_tokens;
  }

  uint32_t shared_end(const Candidate& a, const Candidate& b) const {
    if (cut_alike(a) != cut_alike(b)) return 0;
    const uint32_t pages =
        std::ranges::mismatch(a.row->table.pages, b.row->table.pages).in1 - a.row->table.pages.begin();
    if (pages == 0) return 0;
    const uint32_t shorter = std::min(a.row->position, b.row->position);
    const uint32_t begin = a.split.begin();
    const uint32_t end = a.split.start_of(
        a.split.piece_at(std::min((a.row->table.first + pages) << config_.layout.page_shift, shorter)));
    return is_worth_sharing(begin, end) && end - begin >= (shorter - begin) / kLeastSharedPart ? end : 0;
  }

  // If too many rows share, the prefix tree ends where they have least in common, but is at least half full.
  size_t tree_size(std::span<const Candidate> rest) const {
    uint32_t queries = 0;
    size_t pages = 0;
    for (size_t i = 0; i < rest.size(); ++i) {
      if (i > 0 && rest[i].shared_end == 0) return i;
      queries += rest[i].row->tokens * work_.group;
      pages += rest[i].row->table.pages.size();
      if (i == 0 || (queries <= abi::kWideQueries && pages <= kMostPages)) continue;
      size_t size = i;
      for (size_t fewer = i; fewer > i / 2; --fewer) {
        if (rest[fewer].shared_end < rest[size].shared_end) size = fewer;
      }
      return size;
    }
    return rest.size();
  }

  // Adds the rows, and their branches from `begin` on. Scratch holds a prefix tree that is one deeper than there are
  // blocks.
  void grow(PrefixTree& tree, std::span<const Candidate> sharers, uint32_t begin, uint32_t depth) const {
    const auto add_branch = [&](uint32_t end) {
      tree.branches.push_back(
          {static_cast<uint32_t>(tree.rows.size()), static_cast<uint32_t>(sharers.size()), begin, end});
      tree.depth = std::max(tree.depth, depth++);
      begin = end;
    };
    if (sharers.size() == 1) {
      add_branch(sharers[0].split.end());
      tree.splits.push_back(sharers[0].split);
      return tree.rows.push_back(sharers[0].row);
    }
    const uint32_t end = std::ranges::min(sharers.subspan(1), {}, &Candidate::shared_end).shared_end;
    if (is_worth_sharing(begin, end) && depth <= config_.geometry.blocks) add_branch(end);
    for (auto first = sharers.begin(); first != sharers.end();) {
      const auto last = std::ranges::find(first + 1, sharers.end(), end, &Candidate::shared_end);
      grow(tree, {first, last}, begin, depth);
      first = last;
    }
  }

  const Work& work_;
  const PlannerConfig& config_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<PrefixTree> find_shared_prefixes(const StepShape& step, const PlannerConfig& config) {
  return Finder(step, config).trees();
}

}  // namespace attnd
