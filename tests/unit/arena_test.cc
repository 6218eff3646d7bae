#include "attnd/runtime/queue/arena.h"

#include <cstring>
#include <deque>

#include "attnd/kernels/abi/command.h"
#include "attnd/runtime/cache/page_list.h"
#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

TEST_CASE("The arena takes a plan or a set of constants once, until it is cleared", "[arena]") {
  std::vector<std::byte> memory(abi::kArenaBytes);
  Arena arena(memory.data());
  const std::vector<float> constants = {1, 2, 3};
  Plan plan{.items = {{.op = abi::Op::kCopyPage, .end = 9}}, .words = {5, 6, 7}};
  CHECK(!arena.holds(plan));

  const uint32_t constants_at = arena.place(constants);
  const uint32_t plan_at = arena.place(plan);
  CHECK(plan_at % abi::kArenaAlignment == 0);
  CHECK(std::memcmp(&memory[constants_at], std::as_bytes(std::span(constants)).data(), 12) == 0);
  CHECK(reinterpret_cast<const abi::Item*>(&memory[plan_at])->end == 9);
  CHECK(std::memcmp(&memory[plan_at + sizeof(abi::Item)], plan.words.data(), 12) == 0);
  const Arena::Upload sent = arena.take_unsent();
  CHECK(sent.offset == constants_at);
  CHECK(sent.offset + sent.bytes >= plan_at + plan.bytes());

  CHECK(arena.place(constants) == constants_at);
  CHECK(arena.place(plan) == plan_at);
  CHECK(arena.take_unsent().bytes == 0);
  CHECK(arena.place(std::vector<float>{1, 2, 4}) == sent.offset + sent.bytes);
  CHECK(!arena.has_room(abi::kArenaBytes));

  arena.clear();
  CHECK(!arena.holds(plan));
  CHECK(arena.has_room(abi::kArenaBytes));
  arena.place(constants);
  CHECK(arena.take_unsent().bytes > 0);
}

// An arena, and the device's copy of it as three blocks keep it.
class Uploads {
 public:
  struct Read {
    TableRange table;
    std::shared_ptr<const void> hold;
    std::vector<PageId> expected;
    uint32_t plan_at;
  };

  // Sends a plan of one item, which reads the table from `first` on.
  Read send(const PageList& list, uint32_t first) {
    const TableRange table{list.id(), first, list.entries().subspan(first)};
    Plan plan{.items = {{.op = abi::Op::kRead}}, .tables = {table}, .table_room = room_for(table)};
    const uint32_t plan_at = arena_.place(plan);
    const auto [offset, bytes, patches] = arena_.take_unsent();
    last_bytes = bytes + patches * sizeof(abi::Patch);
    REQUIRE(last_bytes <= round_up(plan.bytes(), abi::kArenaAlignment));
    for (uint32_t block = 0; block < 3; ++block) {
      const abi::Item share = abi::upload_item(offset, bytes, patches, block, 3);
      std::memcpy(&device_[share.begin / 4], &host_[share.begin], share.end - share.begin);
      for (const abi::Patch patch : std::span(reinterpret_cast<abi::Patch*>(&host_[share.table]), share.pieces)) {
        device_[patch.offset / 4] = patch.page;
      }
    }
    return {table, list.hold(), {table.pages.begin(), table.pages.end()}, plan_at};
  }

  bool finds_its_pages(const Read& read) const {
    const uint32_t* plan = &device_[read.plan_at / 4];
    const auto first = static_cast<int32_t>(reinterpret_cast<const abi::Item*>(plan)->table + read.table.first);
    return std::ranges::equal(std::span(plan + first, read.expected.size()), read.expected) &&
           std::ranges::equal(read.table.pages, read.expected);
  }

  size_t last_bytes = 0;

 private:
  std::vector<std::byte> host_{abi::kArenaBytes};
  std::vector<uint32_t> device_ = std::vector<uint32_t>(abi::kArenaBytes / 4);
  Arena arena_{host_.data()};
};

TEST_CASE("A plan keeps the pages that its table had, whatever happens to the table", "[arena]") {
  reference::Random random(GENERATE(1, 2, 3));
  Uploads uploads;
  PageList list;
  std::vector<PageId> model;
  std::deque<Uploads::Read> in_flight;
  for (uint32_t turn = 0; turn < 2000; ++turn) {
    const uint32_t choice = random.between(0, 19);
    if (choice < 4) {
      model.resize(model.size() - random.between(0, choice == 0 ? model.size() : std::min<size_t>(model.size(), 2)));
      list.truncate(model.size());
    }
    // Of so few pages, an entry often gets the one that it had before.
    std::vector<PageId> pages(random.between(1, choice % 3 == 0 ? 40 : 1));
    for (PageId& page : pages) page = random.between(0, 1);
    const size_t first = choice == 4 ? random.between(0, model.size()) : model.size();
    list.write(first, pages);
    model.resize(std::max(model.size(), first + pages.size()));
    std::ranges::copy(pages, &model[first]);
    REQUIRE(std::ranges::equal(list.entries(), model));

    in_flight.push_back(uploads.send(list, random.between(0, 2) == 0 ? random.between(0, model.size() - 1) : 0));
    if (in_flight.size() > abi::kCommandSlots) in_flight.pop_front();
    REQUIRE(std::ranges::all_of(in_flight, [&](const auto& read) { return uploads.finds_its_pages(read); }));
  }
}

TEST_CASE("A table that grows sends only its new entries", "[arena]") {
  Uploads uploads;
  PageList list;
  list.write(0, std::vector<PageId>(32768, 7));
  uploads.send(list, 0);
  for (PageId page = 0; page < 1000; ++page) {
    list.write(list.size(), {&page, 1});
    const Uploads::Read read = uploads.send(list, page % 2 * 30000);
    REQUIRE(uploads.last_bytes == abi::kArenaAlignment + sizeof(abi::Patch));
    REQUIRE((page % 100 != 0 || uploads.finds_its_pages(read)));
  }
}

TEST_CASE("The blocks' shares of an upload add up to it", "[arena]") {
  const uint32_t blocks = GENERATE(1, 5, 132);
  const uint32_t count = GENERATE(1, 131, 133, 100000);
  const uint32_t offset = 3 * abi::kArenaAlignment;
  const uint32_t bytes = count * abi::kArenaAlignment;
  uint32_t reached = offset;
  uint32_t patches = 0;
  for (uint32_t block = 0; block < blocks; ++block) {
    const abi::Item share = abi::upload_item(offset, bytes, count - 1, block, blocks);
    REQUIRE(share.begin == reached);
    REQUIRE(share.end % abi::kArenaAlignment == 0);
    REQUIRE(share.table == offset + bytes + patches * sizeof(abi::Patch));
    reached = share.end;
    patches += share.pieces;
  }
  CHECK(reached == offset + bytes);
  CHECK(patches == count - 1);
}

}  // namespace
}  // namespace attnd::testing
