#include "attnd/kernels/abi/pool.h"

#include <algorithm>
#include <vector>

#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kChunkBytes = 16;

TEST_CASE("Every chunk of the pool belongs to exactly one token's key or value", "[pool]") {
  const auto [head_dim, v_dim] =
      GENERATE(table<uint32_t, uint32_t>({{4, 4}, {72, 72}, {256, 256}, {192, 128}, {576, 512}}));
  const uint32_t page_shift = GENERATE(0, 2, 3, 4, 8);
  const DType dtype = GENERATE(DType::kBF16, DType::kFP8);
  CAPTURE(head_dim, page_shift, name_of(dtype));
  const abi::PoolLayout layout =
      abi::PoolLayout{2, 3, 3, head_dim, page_shift, dtype, false, v_dim, head_dim == 576}.alone();

  std::vector<uint8_t> owners(layout.page_offset(layout.layers, 0) / kChunkBytes);
  uint64_t misalignment = 0;
  const auto claim_side = [&](uint64_t first, abi::Side side) {
    for (uint32_t slot = 0; slot < layout.page_size(); ++slot) {
      for (uint32_t byte = 0; byte < layout.vector_bytes(side); byte += kChunkBytes) {
        const uint64_t offset = first + layout.slot_offset(slot, byte, side);
        misalignment += offset % kChunkBytes;
        ++owners.at(offset / kChunkBytes);
      }
    }
  };
  for (uint32_t layer = 0; layer < layout.layers; ++layer) {
    for (uint32_t page = 0; page < layout.pages; ++page) {
      for (uint32_t head = 0; head < layout.kv_heads; ++head) {
        claim_side(layout.side_offset(layer, page, head, abi::kKey), abi::kKey);
        if (!layout.latent) claim_side(layout.side_offset(layer, page, head, abi::kValue), abi::kValue);
      }
    }
  }
  CHECK(misalignment == 0);
  CHECK(std::ranges::count(owners, 1) == std::ssize(owners));
}

TEST_CASE("Every byte of a packed page belongs to exactly one group's body or tail", "[pool]") {
  const abi::PoolLayout layout{1, 1, 3, GENERATE(64U, 128U, 256U), GENERATE(3U, 4U, 8U), DType::kBF16, true};
  std::vector<uint8_t> owners(layout.page_bytes());
  const auto claim = [&](uint64_t first, uint32_t bytes) {
    for (uint32_t byte = 0; byte < bytes; ++byte) owners.at(first + byte) += first % kChunkBytes == 0 ? 1 : 2;
  };
  for (uint32_t side = 0; side < 2 * layout.kv_heads; ++side) {
    const auto which = static_cast<abi::Side>(side % 2);
    const uint64_t first = layout.side_offset(0, 0, side / 2, which);
    for (uint32_t slot = 0; slot < layout.page_size(); slot += abi::PackedGroup::kSlots) {
      for (uint32_t value = 0; value < layout.head_dim; value += layout.group().span) {
        claim(first + layout.body_offset(slot, value), layout.group().body_bytes());
        claim(first + layout.tail_offset(side / 2, which, slot, value), layout.group().tail_bytes());
      }
    }
  }
  CHECK(std::ranges::count(owners, 1) == std::ssize(owners));
}

TEST_CASE("Pages of 8 tokens or more, laid end to end, make one swizzled tile", "[pool]") {
  const uint32_t head_dim = GENERATE(64, 128, 256);
  const uint32_t page_shift = GENERATE(3, 4, 6);
  const abi::PoolLayout layout{1, 1, 1, head_dim, page_shift, DType::kBF16};
  uint32_t misplaced = 0;
  for (uint32_t token = 0; token < 128; ++token) {
    for (uint32_t byte = 0; byte < layout.vector_bytes(); ++byte) {
      const uint32_t offset = (token >> page_shift) * layout.side_bytes() + layout.slot_offset(token, byte);
      misplaced += offset != abi::swizzled_offset(token, byte, layout.vector_bytes());
    }
  }
  CHECK(misplaced == 0);
}

TEST_CASE("The swizzle XORs a chunk's index with its token's", "[pool]") {
  CHECK(abi::swizzled_offset(0, 17, 256) == 17);
  CHECK(abi::swizzled_offset(3, 17, 256) == 3 * 128 + 2 * 16 + 1);
  CHECK(abi::swizzled_offset(9, 128, 256) == 8 * 256 + 1024 + 128 + 16);
}

TEST_CASE("Offsets do not wrap in a pool of 64 GiB", "[pool]") {
  const abi::PoolLayout layout = abi::PoolLayout{8, 1 << 17, 8, 128, 4, DType::kBF16}.alone();
  CHECK(layout.side_offset(7, layout.pages - 1, 7, abi::kValue) + layout.side_bytes() == uint64_t{64} << 30);
}

TEST_CASE("The words of a page's slots are all of its words, once each", "[pool]") {
  const abi::PoolLayout layout = GENERATE(
      abi::PoolLayout{1, 1, 3, 72, 1, DType::kFP8}, abi::PoolLayout{1, 1, 3, 192, 4, DType::kF16, false, 128},
      abi::PoolLayout{1, 1, 2, 576, 4, DType::kBF16, false, 512, true},
      abi::PoolLayout{1, 1, 3, 64, 4, DType::kBF16, true}, abi::PoolLayout{1, 1, 2, 256, 5, DType::kBF16, true});
  std::vector<uint8_t> owners(layout.page_bytes() / 4);
  for (uint32_t slot = 0; slot < layout.page_size(); ++slot) {
    for (uint32_t word = 0; word < layout.slot_words(); ++word) ++owners.at(layout.word_offset(slot, word) / 4);
  }
  CHECK(std::ranges::count(owners, 1) == std::ssize(owners));
}

}  // namespace
}  // namespace attnd::testing
