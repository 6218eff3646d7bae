#include "attnd/runtime/save/reader.h"

#include <future>

#include "attnd/common/rounding.h"
#include "attnd/runtime/save/pages.h"
#include "attnd/runtime/validate.h"

namespace attnd::save {
namespace {

void require(bool holds, const char* why_damaged) {
  if (!holds) damaged(why_damaged);
}

Lineage take_lineage(FieldReader& fields) {
  Lineage lineage{fields.take<uint64_t>(), fields.take<uint64_t>()};
  if (const auto copied_at = fields.take<uint64_t>(); copied_at != UINT64_MAX) lineage.copied_at = copied_at;
  return lineage;
}

std::string text_of_shape(FieldReader fields) {
  const auto dtype = static_cast<DType>(fields.take());
  const uint32_t page_size = fields.take();
  return fmt::format("{} layers of {}, in pages of {}", fields.take(), name_of(dtype), page_size);
}

std::string text_of_layer(FieldReader& fields) {
  const auto [kv_heads, head_dim, v_dim, window, chunk, latent] = fields.take<std::array<uint32_t, 6>>();
  return fmt::format("{} K/V heads of {}{}, values of {}, window {} and chunk {}", kv_heads, head_dim,
                     latent != 0 ? " (latent)" : "", v_dim, window, chunk);
}

class Reader {
 public:
  Reader(const EngineConfig& config, const LayerGroups& groups, PageReceiver& receiver)
      : cache_(config.cache), limits_(config.limits), groups_(groups), receiver_(receiver) {
    for (uint32_t group = 0; group < groups.size(); ++group)
      plain_bytes_.push_back(plain_bytes(groups.layout(group, cache_.bytes)));
  }

  // One batch is read while the one before it is taken in.
  SavedCache run(const Source& source) {
    Batch batches[2];
    batches[1].read_header(source);
    batches[1].read_record(source, most_record_bytes());
    take_in(batches[1]);  // the shape, which may be refused at once
    batches[0].follow(batches[1]);
    std::future<void> last;
    for (size_t turn = 0;; turn ^= 1) {
      Batch& batch = batches[turn];
      const auto is_over = [&] { return batch.size() > 0 && batch.kind(batch.size() - 1) == Kind::kEnd; };
      while (!is_over() && !batch.is_full()) batch.read_record(source, most_record_bytes());
      if (last.valid()) last.get();
      batches[turn ^ 1].follow(batch);
      last = std::async(std::launch::async, [this, &batch] { take_in(batch); });
      if (is_over()) break;
    }
    last.get();
    std::byte more{};
    require(source({&more, 1}) == 0, "there is more after its end");
    return std::move(saved_);
  }

 private:
  struct SequencePage {
    uint8_t group;
    uint8_t flags;
  };

  // A page, or a sequence's tables, with room to spare for the fields of the most layers that any cache has.
  uint64_t most_record_bytes() const {
    const uint64_t entries = divide_up(limits_.context, cache_.page_size);
    return groups_.slab_bytes() + groups_.size() * entries * sizeof(PageId) + (1 << 20);
  }

  // What is not a page stays in memory until the end, so a file may have only so much of it.
  void count_kept(uint64_t bytes) {
    constexpr uint64_t kBytesEach = 256;
    const uint64_t records = uint64_t{limits_.sequences} + limits_.names;
    const uint64_t most = limits_.table_entries * sizeof(PageId) + records * (2 * kBytesEach + 24 * cache_.layers);
    kept_bytes_ += bytes + kBytesEach;
    if (kept_bytes_ <= most + Batch::kBytes) return;
    throw Stop{
        refuse(Reason::kOverLimit, "the file is too large: it has more names and sequences than the limits allow")};
  }

  void take_in(Batch& batch) {
    saved_.bytes += batch.bytes().size();
    std::atomic<bool> is_intact = true;
    for_each_record(batch.size(), [&](size_t record) {
      if (!batch.is_intact(record)) is_intact = false;
    });
    require(is_intact, "a record fails its checksum");
    for (size_t record = 0; record < batch.size(); ++record) {
      FieldReader fields(batch.payload(record));
      take_record(batch.kind(record), fields);
      fields.finish();
    }
    receiver_.flush();
  }

  void take_record(Kind kind, FieldReader& fields) {
    const Kind place = kind == Kind::kEncoding ? Kind::kPage : kind == Kind::kSequence ? Kind::kName : kind;
    require((kind == Kind::kShape) != has_shape_ && place >= last_place_, "its records are out of order");
    last_place_ = place;
    if (kind == Kind::kEncoding || place == Kind::kName) count_kept(fields.left());
    switch (kind) {
      case Kind::kShape: return take_shape(fields);
      case Kind::kEncoding: return saved_.encodings.push_back(take_encoding(fields, cache_.layers));
      case Kind::kPage: return take_page(fields);
      case Kind::kSchedulerPage: return take_scheduler_page(fields);
      case Kind::kName: return take_name(fields);
      case Kind::kSequence: return take_sequence(fields);
      case Kind::kEnd:
        return require(saved_.scheduler_scales.size() == totals_.of_scheduler, "it lacks a page of the scheduler's");
      default: damaged("a record is of no known kind");
    }
  }

  void take_shape(FieldReader& fields) {
    check_shape(fields);
    has_shape_ = true;
    totals_.of_scheduler = fields.take();
    for (uint32_t group = 0; group < groups_.size(); ++group) {
      for (PageCounts* counts : {&totals_.idle, &totals_.running, &totals_.swapped, &totals_.both}) {
        const auto count = fields.take<uint64_t>();
        require(count <= UINT32_MAX, "a count of pages is impossible");
        (*counts)[group] = static_cast<int64_t>(count);
      }
      totals_.of_sequences += totals_.running[group] + totals_.swapped[group] + totals_.both[group];
    }
    receiver_.expect(totals_);
  }

  void check_shape(FieldReader& saved) const {
    const Fields own_fields = shape_fields(cache_);
    FieldReader own(own_fields.bytes());
    const auto require_same = [](const std::string& where, const std::string& theirs, const std::string& ours) {
      if (theirs != ours)
        throw Stop{malformed("the file is of another shape: {} has {}, but this cache's has {}", where, theirs, ours)};
    };
    require_same("its pool", text_of_shape(saved), text_of_shape(own));
    saved.take_bytes(own.take_bytes(3 * sizeof(uint32_t)).size());
    for (uint32_t layer = 0; layer < cache_.layers; ++layer)
      require_same(fmt::format("its layer {}", layer), text_of_layer(saved), text_of_layer(own));
  }

  void take_page(FieldReader& fields) {
    const uint32_t group = fields.take();
    SavedPage page{static_cast<uint8_t>(group), fields.take()};
    require(group < groups_.size() && page.flags != 0 && page.flags < 2 * kPublished &&
                page.is_idle() == (sequence_pages_.size() == totals_.of_sequences),
            "a page has a wrong group or flags");
    if ((page.flags & kPublished) != 0) {
      page.encoding = fields.take();
      page.depth = fields.take();
      page.key = fields.take<PageKey>();
      require(page.encoding < saved_.encodings.size(), "a page has no encoding");
    }
    if (page.is_idle()) {
      require(++idle_pages_[group] <= totals_.idle[group], "it has more pages than it says");
    } else {
      sequence_pages_.push_back({page.group, static_cast<uint8_t>(page.flags)});
    }
    receiver_.take(page, fields.take_bytes(plain_bytes_[group]).data());
  }

  void take_scheduler_page(FieldReader& fields) {
    const PageId page = saved_.scheduler_scales.size();
    require(page < totals_.of_scheduler, "it has more of the scheduler's pages than it says");
    std::vector<PageScales::Page>& scales =
        saved_.scheduler_scales.emplace_back(cache_.dtype == DType::kFP8 ? cache_.layers : 0);
    for (PageScales::Page& layer : scales) layer = {fields.take<float>(), fields.take<float>(), fields.take()};
    receiver_.take_scheduler_page(page, fields.take_bytes(plain_bytes_[0]).data());
  }

  void take_name(FieldReader& fields) {
    Name name{.lease = std::chrono::milliseconds(fields.take<int64_t>()), .tag = fields.take<uint64_t>()};
    name.lineage = take_lineage(fields);
    name.is_detached = fields.take() != 0;
    const std::span<const std::byte> text = fields.take_bytes(fields.left());
    name.text.assign(reinterpret_cast<const char*>(text.data()), text.size());
    require(!validate_name(name.text) && !validate_lease(name.lease) &&
                (saved_.names.empty() || saved_.names.back().text < name.text),
            "a name is wrong");
    saved_.names.push_back(std::move(name));
  }

  void take_sequence(FieldReader& fields) {
    const auto id = fields.take<SequenceId>();
    Sequence sequence{.lineage = take_lineage(fields)};
    const auto [in_scheduler_pages, is_swapped, is_adopted, is_orphan] = fields.take<std::array<uint8_t, 4>>();
    sequence.is_swapped = is_swapped != 0 && in_scheduler_pages == 0;
    sequence.is_adopted = is_adopted != 0 && in_scheduler_pages == 0;
    sequence.is_orphan = is_orphan != 0;
    const uint32_t layers = in_scheduler_pages != 0 ? 0 : cache_.layers;
    sequence.rotary_changes.assign(layers, fields.take());  // the file has only the earliest
    for (std::vector<uint32_t>* by_layer : {&sequence.lengths, &sequence.seen_from}) {
      while (by_layer->size() < layers) by_layer->push_back(fields.take());
    }
    sequence.encoding = take_encoding(fields, layers);
    require(in_scheduler_pages == 0 || totals_.of_scheduler > 0, "a sequence is in pages that the file lacks");
    for (uint8_t group = 0; group < groups_.size(); ++group) take_table(fields, sequence, group);
    require(!saved_.names.empty() && saved_.names.back().sequences.emplace(id, std::move(sequence)).second,
            "a sequence has no name, or comes twice");
  }

  void take_table(FieldReader& fields, Sequence& sequence, uint8_t group) {
    Table& table = sequence.tables.emplace_back();
    table.first = fields.take();
    const uint32_t size = fields.take();
    entries_ += size;
    if (size > divide_up(limits_.context, cache_.page_size) || entries_ > limits_.table_entries) {
      throw Stop{
          refuse(Reason::kOverLimit,
                 "the file is too large: its tables are longer than limits.context or limits.table_entries allows")};
    }
    const bool has_window = groups_[group].window.hides_any() && !sequence.in_scheduler_pages();
    require(table.first <= (has_window ? size : 0), "a table starts where it cannot");
    std::vector<PageId> pages(table.first);
    while (pages.size() < size) check_entry(sequence, group, pages.emplace_back(fields.take()));
    table.pages.write(0, pages);
    if (sequence.in_scheduler_pages()) return;
    for (const uint32_t layer : groups_[group].layers) {
      const uint64_t length = sequence.lengths[layer];
      require(length >= uint64_t{table.first} * cache_.page_size && length <= uint64_t{size} * cache_.page_size &&
                  sequence.seen_from[layer] <= length,
              "a length is outside its table");
    }
  }

  void check_entry(const Sequence& sequence, uint8_t group, uint32_t number) const {
    if (sequence.in_scheduler_pages())
      return require(number < totals_.of_scheduler, "a table has a page that the file lacks");
    require(number < sequence_pages_.size() && sequence_pages_[number].group == group,
            "a table has a page that the file lacks");
    require((sequence_pages_[number].flags & (sequence.is_swapped ? kSwapped : kRunning)) != 0,
            "a page is not in its sequence's tier");
  }

  const CacheConfig& cache_;
  const Limits& limits_;
  const LayerGroups& groups_;
  PageReceiver& receiver_;
  std::vector<uint64_t> plain_bytes_;  // by group

  // What the file has said so far.
  SavedCache saved_;
  bool has_shape_ = false;
  Kind last_place_ = Kind::kShape;
  PageTotals totals_;
  std::vector<SequencePage> sequence_pages_;
  PageCounts idle_pages_;
  uint64_t entries_ = 0;
  uint64_t kept_bytes_ = 0;
};

}  // namespace

SavedCache read_file(const Source& source, const EngineConfig& config, const LayerGroups& groups,
                     PageReceiver& receiver) {
  return Reader(config, groups, receiver).run(source);
}

}  // namespace attnd::save
