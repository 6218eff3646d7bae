#include "attnd/tests/unit/plan_replay.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "attnd/kernels/abi/command.h"
#include "attnd/kernels/abi/cuts.h"

namespace attnd::testing {
namespace {

using abi::Item;
using abi::kNone;
using abi::Op;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

uint32_t word_at(const Plan& plan, uint32_t word) {
  const uint32_t index = word - static_cast<uint32_t>(plan.items.size() * sizeof(Item) / sizeof(uint32_t));
  require(index < plan.words.size(), "a word lies among the plan's");
  return plan.words[index];
}

// Each block's items, last first.
std::vector<std::vector<const Item*>> chains_of(const Plan& plan, uint32_t blocks) {
  require(plan.items.size() >= blocks, "every block has a first item");
  std::vector<bool> reached(plan.items.size());
  std::vector<std::vector<const Item*>> chains(blocks);
  for (uint32_t block = 0; block < blocks; ++block) {
    std::vector<const Item*>& chain = chains[block];
    for (uint32_t index = block; index != kNone; index = plan.items[index].next) {
      require(index < plan.items.size() && !reached[index], "a chain stays in the plan, and meets no item twice");
      reached[index] = true;
      chain.push_back(&plan.items[index]);
    }
    require(std::ranges::is_partitioned(chain, [](const Item* item) { return item->op != Op::kMerge; }),
            "a block's merges come after its other items");
    std::ranges::reverse(chain);
  }
  require(std::ranges::count(reached, false) == 0, "every item is in a chain");
  return chains;
}

class Replay {
 public:
  Replay(std::span<const StepShape* const> steps, const PlannerConfig& config) : steps_(steps), config_(config) {
    for (const StepShape* step : steps) {
      outputs_.emplace_back(step->tokens() * config.layout.kv_heads * step->work.group);
      transfers_.emplace_back(step->tokens() * config.layout.kv_heads);
    }
  }

  void run(const Plan& plan) {
    require(plan.bytes() <= abi::kArenaBytes, "a plan fits the arena");
    plan_ = &plan;
    scratch_.assign(config_.geometry.partials(), {});
    auto chains = chains_of(plan, config_.geometry.blocks);
    for (bool progress = true; std::exchange(progress, false);) {
      for (auto& chain : chains) {
        for (; !chain.empty() && can_start(*chain.back()); chain.pop_back(), progress = true) run(*chain.back());
      }
    }
    require(std::ranges::all_of(chains, &std::vector<const Item*>::empty), "no block waits for ever");
    require(std::ranges::none_of(scratch_, &Partial::awaits_merge), "every partial result is merged");
  }

  Derivations finish() {
    for (size_t step = 0; step < steps_.size(); ++step) {
      require(std::ranges::none_of(outputs_[step], [](const Derivation& output) { return output.pieces.empty(); }),
              "every query has an output");
      require(!transfers(steps_[step]->work) || std::ranges::count(transfers_[step], nullptr) == 0,
              "every new token is appended, or read");
    }
    return std::move(outputs_);
  }

 private:
  struct Query {
    const RowShape* row = nullptr;
    uint32_t token = 0;  // of the row
    size_t output = 0;   // in its step's `out`

    bool operator==(const Query&) const = default;
  };

  struct Partial {
    const Item* writer = nullptr;
    Derivation derivation;
    Query query;
    bool awaits_merge = false;
  };

  static bool transfers(const Work& work) { return work.appends || work.group == 0; }

  const Work& work_of(const Item& item) const { return steps_[item.step]->work; }

  const RowShape& row_of(const Item& item) const {
    require(item.step < steps_.size(), "an item's step is one of the command's");
    const std::vector<RowShape>& rows = steps_[item.step]->rows;
    const auto row = std::prev(std::ranges::upper_bound(rows, item.token, {}, &RowShape::token));
    const uint32_t skipped = item.token - row->token;
    require(row->position + skipped == item.position && row->rope_position + skipped == item.rope_position,
            "an item has the fields of its row, or of the rest of it from some token on");
    return *row;
  }

  Query query_of(const Item& item, uint32_t i) const {
    const uint32_t group = work_of(item).group;
    uint32_t token = (item.first_query + i) / group;
    const RowShape* row = nullptr;
    if (item.is_shared()) {
      const abi::Member member{word_at(*plan_, item.members + 2 * token),
                               word_at(*plan_, item.members + 2 * token + 1)};
      row = &*std::prev(std::ranges::upper_bound(steps_[item.step]->rows, member.token, {}, &RowShape::token));
      token = member.token - row->token;
      require(item.rope_position + member.rope_position == row->rope_position + token,
              "a member has its rope position");
    } else {
      row = &row_of(item);
      token += item.token - row->token;
    }
    require(token < row->tokens, "an item's queries are its rows'");
    const size_t head = size_t{row->token + token} * config_.layout.kv_heads + item.head;
    return {row, token, head * group + (item.first_query + i) % group};
  }

  Partial& partial_at(uint64_t index) {
    require(index < scratch_.size(), "scratch stays within Geometry::partials()");
    return scratch_[index];
  }

  void claim(uint64_t index, Partial partial) {
    require(partial_at(index).writer == nullptr, "no part of scratch is written twice");
    scratch_[index] = std::move(partial);
  }

  bool can_start(const Item& item) {
    for (uint64_t piece = 0; item.op == Op::kMerge && piece < item.pieces; ++piece) {
      for (uint32_t i = 0; i < item.queries; ++i) {
        if (partial_at(item.partial + piece * item.stride + i).writer == nullptr) return false;
      }
    }
    return true;
  }

  void run(const Item& item) {
    if (item.op == Op::kNothing) return;
    if (item.op == Op::kAttend || item.op == Op::kMerge) {
      require(item.head < config_.layout.kv_heads && item.queries > 0 && item.queries <= config_.geometry.item_queries,
              "an item has queries of a head, and no more than the geometry allows");
      require((item.cuts != abi::Cuts::kNone) == config_.batch_invariant, "just the invariant items have cuts");
      return item.op == Op::kMerge ? merge(item) : attend(item);
    }

    check_pages(item, row_of(item));
    require(item.op == (work_of(item).appends ? Op::kAppend : Op::kRead) && item.begin >= item.position,
            "a transfer is of its step's kind, and of the row's own tokens");
    for (uint32_t head = 0; head < config_.layout.kv_heads; ++head) {
      for (uint32_t position = item.begin; position < item.end; ++position) transfer(item, position, head);
    }
  }

  void check_pages(const Item& item, const RowShape& row) const {
    require(item.begin < item.end && item.end <= row.position + row.tokens, "an item has positions, all of its row");
    const uint32_t shift = config_.layout.page_shift;
    require(item.begin >> shift >= row.table.first, "an item touches no page behind the window");
    for (uint32_t entry = item.begin >> shift; entry <= (item.end - 1) >> shift; ++entry) {
      require(page_at(*plan_, item, entry) == row.table.pages[entry - row.table.first],
              "an item finds its row's pages");
    }
  }

  const Plan*& transferred_by(const Item& item, uint32_t position, uint32_t head) {
    return transfers_[item.step][(item.token + position - item.position) * config_.layout.kv_heads + head];
  }

  void transfer(const Item& item, uint32_t position, uint32_t head) {
    require(transfers(work_of(item)), "a step that only attends transfers nothing");
    require(std::exchange(transferred_by(item, position, head), plan_) == nullptr, "no token is appended twice");
  }

  void check_members(const Item& item) const {
    require(!item.appends && item.position >= item.end && item.partial != kNone, "a shared item is only a prefix");
    for (uint32_t i = 0; i < item.queries; i += work_of(item).group) {
      const Query query = query_of(item, i);
      check_pages(item, *query.row);
      require(
          item.begin >= work_of(item).first_seen(query.row->position + query.token) && item.end <= query.row->position,
          "a member sees all of a shared item's positions, and none is new");
    }
  }

  void attend(const Item& item) {
    item.is_shared() ? check_members(item) : check_pages(item, row_of(item));
    for (uint32_t position = std::max(item.begin, item.position); position < item.end; ++position) {
      if (item.appends) {
        transfer(item, position, item.head);
      } else if (work_of(item).appends) {
        const Plan* appender = transferred_by(item, position, item.head);
        require(appender != nullptr && appender != plan_,
                "a new token is appended by its reader or an earlier command");
      }
    }
    std::vector<Derivation> results(1);
    for (uint32_t begin = item.begin; begin < item.end; begin = results.back().pieces.back().second) {
      if (item.cuts == abi::Cuts::kApart && begin != item.begin) results.emplace_back();
      results.back().pieces.emplace_back(begin,
                                         std::min(item.end, config_.batch_invariant ? abi::piece_end(begin) : kNone));
    }
    require(results.size() == abi::results_of(item), "an item has as many results as the backends think");
    for (uint32_t i = 0; i < item.queries; ++i) {
      for (uint64_t line = 0; line < results.size(); ++line) {
        if (item.partial == kNone) {
          write_output(item, query_of(item, i), results[line]);
        } else {
          claim(item.partial + line * item.stride + i, {&item, results[line], query_of(item, i), true});
        }
      }
    }
  }

  void merge(const Item& item) {
    for (uint32_t i = 0; i < item.queries; ++i) {
      Derivation derivation;
      for (uint64_t piece = 0; piece < item.pieces; ++piece) {
        Partial& partial = partial_at(item.partial + piece * item.stride + i);
        require(std::exchange(partial.awaits_merge, false), "no partial result is merged twice");
        require(partial.query == query_of(item, i), "a merge joins its own query's results");
        require(piece == 0 || partial.derivation.pieces.size() == 1, "only the first result is itself a fold");
        std::ranges::copy(partial.derivation.pieces, std::back_inserter(derivation.pieces));
      }
      write_output(item, query_of(item, i), derivation);
    }
  }

  void write_output(const Item& item, const Query& query, const Derivation& derivation) {
    const Work& work = work_of(item);
    const uint32_t end = query.row->position + query.token + 1;
    const uint32_t begin = work.window.first_seen(end - 1);
    Derivation& output = outputs_[item.step][query.output];
    require(output.pieces.empty(), "no output is written twice");
    uint32_t covered = begin;
    for (const auto& piece : derivation.pieces) {
      const uint32_t from = std::max(piece.first, begin);
      const uint32_t to = std::min(piece.second, end);
      if (from >= to) continue;
      require(std::exchange(covered, to) == from, "a query's pieces follow each other with no gap and no overlap");
      output.pieces.emplace_back(from, to);
    }
    require(covered == end, "a query's pieces reach its own token");
  }

  std::span<const StepShape* const> steps_;
  const PlannerConfig& config_;
  Derivations outputs_;
  std::vector<std::vector<const Plan*>> transfers_;  // by step, then [token][K/V head]: the plan that made it

  // Of the plan in progress.
  const Plan* plan_ = nullptr;
  std::vector<Partial> scratch_;
};

}  // namespace

Derivations replay(std::span<const StepShape* const> steps, std::span<const Plan> plans, const PlannerConfig& config) {
  Replay replay(steps, config);
  for (const Plan& plan : plans) replay.run(plan);
  return replay.finish();
}

PageId page_at(const Plan& plan, const Item& item, uint32_t entry) {
  if (!item.has_row()) return word_at(plan, item.table + entry);
  require(item.table < plan.tables.size(), "an item's table is one of the plan's");
  const TableRange& table = plan.tables[item.table];
  require(entry >= table.first && entry < table.end(), "an item's table has its entries");
  return table.pages[entry - table.first];
}

}  // namespace attnd::testing
