// Reads a saved cache, and checks each record against the file itself and the engine's settings. It changes nothing.
#pragma once

#include "attnd/runtime/cache/names.h"
#include "attnd/runtime/save/records.h"

namespace attnd::save {

// The file's pages, by who held them.
struct PageTotals {
  PageCounts idle;  // at most
  PageCounts running;
  PageCounts swapped;
  PageCounts both;
  uint32_t of_scheduler = 0;
  size_t of_sequences = 0;  // which come first
};

struct SavedPage {
  uint8_t group = 0;
  uint32_t flags = 0;
  // If it is published.
  uint32_t encoding = 0;
  uint32_t depth = 0;
  PageKey key = {};

  bool is_idle() const { return flags == kPublished; }
};

// Takes the pages as they come, on one thread at a time. It may throw Stop.
class PageReceiver {
 public:
  virtual void expect(const PageTotals& totals) = 0;
  // `plain` lasts until the next `flush`.
  virtual void take(const SavedPage& page, const std::byte* plain) = 0;
  virtual void take_scheduler_page(PageId page, const std::byte* plain) = 0;
  virtual void flush() = 0;

 protected:
  ~PageReceiver() = default;
};

// All but the pages.
struct SavedCache {
  uint64_t bytes = 0;
  std::vector<Encoding> encodings;
  std::vector<std::vector<PageScales::Page>> scheduler_scales;  // by page, and then by layer
  std::vector<Name> names;  // their tables have the numbers of the file's pages, or else the scheduler's ids
};

// Throws Stop.
SavedCache read_file(const Source& source, const EngineConfig& config, const LayerGroups& groups,
                     PageReceiver& receiver);

}  // namespace attnd::save
