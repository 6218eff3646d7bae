#include "attnd/bench/kernel/cases.h"

#include <algorithm>
#include <regex>
#include <stdexcept>

#include "attnd/tests/reference/random.h"

namespace attnd::bench {
namespace {

// Read between two uses of the same bytes: eight times an H100's L2.
constexpr uint64_t kColdBytes = 400'000'000;

std::vector<RowShape> rows(uint32_t count, uint32_t context, uint32_t tokens = 1) {
  return std::vector<RowShape>(count, {context, tokens});
}

std::vector<RowShape> random_rows(uint32_t count, uint32_t longest) {
  reference::Random random(1);
  std::vector<RowShape> result;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t prefix = random.between(1, longest);
    const uint32_t chunk = random.between(1, longest);
    result.push_back({prefix + chunk, chunk});
  }
  return result;
}

std::vector<Case> decode_cases() {
  const auto decode = [](uint32_t count, uint32_t context, std::vector<std::string> groups = {}) {
    groups.emplace_back("decode");
    return Case{std::to_string(count) + "x" + std::to_string(context), groups, rows(count, context)};
  };
  std::vector<RowShape> ragged = rows(64, 512);
  ragged.front().context = 65536;
  return {decode(1, 1024),   decode(1, 4096, {"wire"}), decode(1, 16384, {"wire"}),    decode(1, 131072),
          decode(8, 1024),   decode(8, 4096, {"cpu"}),  decode(8, 16384, {"wire"}),    decode(32, 4096),
          decode(128, 1024), decode(32, 16384),         {"ragged", {"decode"}, ragged}};
}

std::vector<Case> gpu_cases() {
  const Case forks = {.name = "forks-16", .groups = {"forks"}, .rows = rows(16, 16384 + 64), .shared = 16384};
  const Case long_extend = {
      .name = "extend-2048", .groups = {"extend"}, .rows = rows(1, 16384, 2048), .compute_bound = true};
  const Case ragged_extend = {.name = "extend-ragged",
                              .groups = {"extend"},
                              .rows = random_rows(19, 6165),
                              .q_heads = 12,
                              .kv_heads = 4,
                              .compute_bound = true};
  Case token_pages = ragged_extend;
  token_pages.name += "-page-1";
  token_pages.page_size = 1;

  std::vector<Case> cases = decode_cases();
  std::vector<Case> invariant = {forks, long_extend, ragged_extend};
  std::ranges::copy_if(cases, std::back_inserter(invariant),
                       [](const Case& shape) { return shape.kv_bytes() >= 128U << 20; });
  for (Case shape : invariant) {
    shape.name = "invariant-" + shape.name;
    shape.groups = {"invariant"};
    shape.batch_invariant = true;
    cases.push_back(shape);
  }

  cases.insert(cases.end(), {forks,
                             {.name = "forks-1", .groups = {"forks"}, .rows = rows(1, 65536 + 64), .shared = 65536},
                             {.name = "forks-8", .groups = {"forks"}, .rows = rows(8, 65536 + 64), .shared = 65536},
                             {.name = "heads-64-8", .groups = {"layout"}, .rows = rows(32, 4096), .q_heads = 64},
                             {.name = "heads-32-1", .groups = {"layout"}, .rows = rows(1, 131072), .kv_heads = 1},
                             {.name = "dim-64", .groups = {"layout"}, .rows = rows(8, 32768), .head_dim = 64},
                             {.name = "dim-256", .groups = {"layout"}, .rows = rows(8, 8192), .head_dim = 256},
                             {.name = "f16", .groups = {"layout"}, .rows = rows(8, 16384), .dtype = DType::kF16},
                             {.name = "page-1", .groups = {"layout"}, .rows = rows(8, 16384), .page_size = 1},
                             {.name = "fp8-1x16384", .groups = {"fp8"}, .rows = rows(1, 16384), .fp8 = true},
                             {.name = "fp8-32x4096", .groups = {"fp8"}, .rows = rows(32, 4096), .fp8 = true},
                             {.name = "draft-2", .groups = {"draft"}, .rows = rows(32, 4096, 2)},
                             {.name = "draft-4", .groups = {"draft"}, .rows = rows(32, 4096, 4)},
                             {.name = "draft-8", .groups = {"draft"}, .rows = rows(32, 4096, 8)},
                             {.name = "window-4096", .groups = {"window"}, .rows = rows(8, 65536), .window = 4096},
                             long_extend,
                             ragged_extend,
                             token_pages});
  for (Case shape : std::vector(cases)) {
    if (shape.cache_dtype() != DType::kBF16 || shape.page_size == 1 || shape.batch_invariant) continue;
    shape.name = "packed-" + shape.name;
    shape.groups = {"packed"};
    shape.packed = true;
    cases.push_back(shape);
  }
  for (Case& shape : cases) shape.groups.emplace_back("gpu");
  return cases;
}

// One of each kind, for testing the benchmark itself. They fit in the caches, so their times mean nothing.
std::vector<Case> tiny_cases() {
  std::vector<Case> cases = {
      {.name = "tiny-decode", .rows = {{4200}, {17}, {2}}},
      {.name = "tiny-f16", .rows = rows(2, 70, 4), .kv_heads = 1, .head_dim = 64, .dtype = DType::kF16},
      {.name = "tiny-fp8", .rows = rows(2, 130), .fp8 = true},
      {.name = "tiny-forks", .rows = rows(3, 270), .shared = 256},
      {.name = "tiny-invariant", .rows = rows(3, 70), .shared = 64, .batch_invariant = true},
      {.name = "tiny-window", .rows = rows(2, 600, 2), .window = 50},
      {.name = "tiny-extend", .rows = random_rows(3, 90), .page_size = 1, .compute_bound = true}};
  for (Case& shape : cases) {
    shape.groups = {"tiny"};
    shape.fixed_layers = 2;
  }
  return cases;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases = gpu_cases();
  cases.push_back({.name = "full-pool", .rows = rows(8, 16384), .fills_memory = true, .fixed_layers = 32});
  cases.push_back({.name = "64x16384", .rows = rows(64, 16384)});
  std::ranges::move(tiny_cases(), std::back_inserter(cases));
  return cases;
}

std::regex compile(const std::string& pattern) try {
  return std::regex(pattern);
} catch (const std::regex_error& error) {
  throw std::invalid_argument("'" + pattern + "' is not a regular expression: " + error.what());
}

}  // namespace

uint32_t Case::tokens() const {
  uint32_t total = 0;
  for (const RowShape& row : rows) total += row.tokens;
  return total;
}

uint32_t Case::layers() const {
  return fixed_layers != 0 ? fixed_layers : static_cast<uint32_t>(1 + (kColdBytes + kv_bytes() - 1) / kv_bytes());
}

uint64_t Case::kv_bytes() const {
  uint64_t read = shared;
  for (const RowShape& row : rows) read += row.context - std::max(shared, first_seen(row.position()));
  return read * 2 * kv_heads * head_dim * size_of(cache_dtype());
}

uint64_t Case::flops() const {
  uint64_t scores = 0;
  for (const RowShape& row : rows) {
    for (uint32_t position = row.position(); position < row.context; ++position) {
      scores += position + 1 - first_seen(position);
    }
  }
  return scores * 4 * q_heads * head_dim;
}

std::vector<Case> select_cases(std::span<const std::string> patterns) {
  const std::vector<Case> all = all_cases();
  std::vector<Case> selected;
  for (const std::string& pattern : patterns) {
    const auto matches = [regex = compile(pattern)](const std::string& text) { return std::regex_match(text, regex); };
    const auto wanted = [&](const Case& shape) {
      return matches(shape.name) || std::ranges::any_of(shape.groups, matches);
    };
    if (std::ranges::none_of(all, wanted)) {
      throw std::invalid_argument("no case or group matches '" + pattern + "': see --list");
    }
    for (const Case& shape : all) {
      if (wanted(shape) && std::ranges::count(selected, shape.name, &Case::name) == 0) selected.push_back(shape);
    }
  }
  return selected;
}

}  // namespace attnd::bench
