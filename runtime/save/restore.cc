// A restore reads into pages that were unused, and that it holds itself. Only once the whole file has passed its checks
// does any name or prefix get them. A call that is short of pages gets those of prefixes, oldest first.
#include <future>

#include "attnd/common/rounding.h"
#include "attnd/runtime/save/pages.h"
#include "attnd/runtime/save/save.h"

namespace attnd::save {
namespace {

struct RestoredPage {
  Hold hold;
  uint32_t flags = 0;
  // If it is published.
  uint32_t encoding = 0;
  uint32_t depth = 0;
  PageKey key = {};
};

// Where the pages of sequences go.
enum class Placement : uint8_t { kAsSaved, kAllInPool, kAllOnHost };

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

class Restorer final : public Borrower {
 public:
  explicit Restorer(EngineState& engine)
      : engine_(engine),
        cache_(engine.config.cache),
        keeper_(engine.keeper),
        groups_(keeper_.groups()),
        store_(keeper_.store()),
        staging_(engine) {}
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;

  // Sequences' pages go last entry first, and the idle ones as they came, which keeps the order of eviction.
  ~Restorer() {
    if (has_scheduler_pages_ && !is_installed_) clear_scheduler_pages();
    const std::scoped_lock lock(engine_.mutex);
    engine_.borrowers.remove(this);
    if (has_scheduler_pages_) keeper_.is_restoring_scheduler_pages = false;
    for (size_t i = std::min(sequence_pages_, pages_.size()); i-- > 0;) pages_[i].hold.let_go(store_);
    for (RestoredPage& page : pages_) page.hold.let_go(store_);
    store_.note_write();
  }

  Answer ask_for_pages() override {
    constexpr size_t kParts = 64;
    first_idle_page_ = std::max(first_idle_page_, sequence_pages_);
    if (first_idle_page_ >= written_pages_) return first_idle_page_ < pages_.size() ? Answer::kSoon : Answer::kNo;
    if (is_installed_) return Answer::kSoon;
    const size_t end = first_idle_page_ + divide_up(written_pages_ - first_idle_page_, kParts);
    for (; first_idle_page_ < end; ++first_idle_page_) pages_[first_idle_page_].hold.let_go(store_);
    store_.note_write();
    return Answer::kGivenBack;
  }

  // One batch is read while the one before it is taken in.
  Contents run(const Source& source, std::optional<Handle> into) {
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
    install(into);
    return contents_;
  }

 private:
  // A page's bytes in a record, and where they go.
  struct Arrival {
    uint8_t group;
    const std::byte* plain;
    PagePlace to;
  };

  // A page, or a sequence's tables, with room to spare for the fields of the most layers that any cache has.
  uint64_t most_record_bytes() const {
    const uint64_t entries = divide_up(engine_.config.limits.context, cache_.page_size);
    return groups_.slab_bytes() + groups_.size() * entries * sizeof(PageId) + (1 << 20);
  }

  // What is not a page stays in memory until the end, so a file may have only so much of it.
  void count_kept(uint64_t bytes) {
    constexpr uint64_t kBytesEach = 256;
    const Limits& limits = engine_.config.limits;
    const uint64_t records = uint64_t{limits.sequences} + limits.names;
    const uint64_t most = limits.table_entries * sizeof(PageId) + records * (2 * kBytesEach + 24 * cache_.layers);
    kept_bytes_ += bytes + kBytesEach;
    if (kept_bytes_ <= most + Batch::kBytes) return;
    throw Stop{
        refuse(Reason::kOverLimit, "the file is too large: it has more names and sequences than the limits allow")};
  }

  void take_in(Batch& batch) {
    contents_.bytes += batch.bytes().size();
    std::atomic<bool> is_intact = true;
    for_each_record(batch.size(), [&](size_t record) {
      if (!batch.is_intact(record)) is_intact = false;
    });
    require(is_intact, "a record fails its checksum");
    for (size_t record = 0; record < batch.size(); ++record) {
      FieldReader fields(batch.payload(record));
      take_record(batch.kind(record), fields);
      fields.finish();
      if (staged_bytes_ >= Batch::kBytes) write_pages();
    }
    write_pages();
  }

  void take_record(Kind kind, FieldReader& fields) {
    const Kind place = kind == Kind::kEncoding ? Kind::kPage : kind == Kind::kSequence ? Kind::kName : kind;
    require((kind == Kind::kShape) != has_shape_ && place >= last_place_, "its records are out of order");
    last_place_ = place;
    if (kind == Kind::kEncoding || place == Kind::kName) count_kept(fields.left());
    switch (kind) {
      case Kind::kShape: return take_shape(fields);
      case Kind::kEncoding: return encodings_.push_back(take_encoding(fields, cache_.layers));
      case Kind::kPage: return take_page(fields);
      case Kind::kSchedulerPage: return take_scheduler_page(fields);
      case Kind::kName: return take_name(fields);
      case Kind::kSequence: return take_sequence(fields);
      case Kind::kEnd:
        return require(scheduler_scales_.size() == saved_scheduler_pages_, "it lacks a page of the scheduler's");
      default: damaged("a record is of no known kind");
    }
  }

  void take_shape(FieldReader& fields) {
    check_shape(fields);
    has_shape_ = true;
    saved_scheduler_pages_ = fields.take();
    std::array<PageCounts, 4> counts;  // by flags
    for (uint32_t group = 0; group < groups_.size(); ++group) {
      for (PageCounts& of_flags : counts) {
        const auto count = fields.take<uint64_t>();
        require(count <= UINT32_MAX, "a count of pages is impossible");
        of_flags[group] = static_cast<int64_t>(count);
      }
      sequence_pages_ += counts[kRunning][group] + counts[kSwapped][group] + counts[kRunning | kSwapped][group];
    }
    idle_left_ = counts[0];

    const std::scoped_lock lock(engine_.mutex);
    engine_.borrowers.push_back(this);
    choose_placement(counts[kRunning], counts[kSwapped], counts[kRunning | kSwapped]);
    if (saved_scheduler_pages_ == 0) return;
    if (saved_scheduler_pages_ > cache_.scheduler_pages) {
      throw Stop{refuse(Reason::kNoPages,
                        "the file is too large: it has {} of the scheduler's pages, but this cache has {}",
                        saved_scheduler_pages_, cache_.scheduler_pages)};
    }
    if (keeper_.has_used_scheduler_pages || keeper_.is_restoring_scheduler_pages) {
      throw Stop{
          refuse(Reason::kSequenceExists, "the file has the scheduler's pages, but this cache has used its own")};
    }
    has_scheduler_pages_ = keeper_.is_restoring_scheduler_pages = true;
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

  bool fits(Tier tier, const PageCounts& pages) const {
    return store_.tier(tier).has_unused(pages) && (tier == kHostTier || !keeper_.check_room({pages}));
  }

  void choose_placement(const PageCounts& running, const PageCounts& swapped, const PageCounts& both) {
    const PageCounts all = running + swapped + both;
    if (fits(kPool, running + both) && fits(kHostTier, swapped + both)) {
      placement_ = Placement::kAsSaved;
    } else if (fits(kPool, all) || fits(kHostTier, all)) {
      placement_ = fits(kPool, all) ? Placement::kAllInPool : Placement::kAllOnHost;
    } else {
      throw Stop{refuse(
          Reason::kNoPages,
          "the file is too large: its sequences need {} bytes, but the pool has {} that are unused, and the host "
          "tier {}; a restore evicts no prefix",
          groups_.bytes_of(all), store_.tier(kPool).unused_bytes(), store_.tier(kHostTier).unused_bytes())};
    }
  }

  void take_page(FieldReader& fields) {
    const uint32_t group = fields.take();
    RestoredPage page{.hold = {static_cast<uint8_t>(group)}, .flags = fields.take()};
    const bool is_idle = pages_.size() >= sequence_pages_;
    require(group < groups_.size() && page.flags < 2 * kPublished && is_idle == (page.flags == kPublished) &&
                page.flags != 0,
            "a page has a wrong group or flags");
    if ((page.flags & kPublished) != 0) {
      page.encoding = fields.take();
      page.depth = fields.take();
      page.key = fields.take<PageKey>();
      require(page.encoding < encodings_.size(), "a page has no encoding");
    }
    const std::byte* plain = fields.take_bytes(plain_bytes(engine_.copier.layout(group))).data();

    const std::scoped_lock lock(engine_.mutex);
    const auto [in_pool, on_host] = is_idle ? tiers_of_idle(page) : tiers_of_held(page);
    if (is_idle && !in_pool && !on_host) return;
    Hold& hold = pages_.emplace_back(page).hold;
    if (in_pool) stage(group, plain, hold.in_pool = store_.take(group));
    if (!on_host) return;
    hold.on_host = store_.take_on_host(group, hold.in_pool);
    arrivals_.push_back(
        {hold.group, plain, engine_.copier.place_of(kHostTier, group, store_.stored()[hold.on_host].in[kHostTier])});
  }

  // These two say whether it goes to the pool, and whether to the host tier.
  std::pair<bool, bool> tiers_of_held(const RestoredPage& page) const {
    const bool is_as_saved = placement_ == Placement::kAsSaved;
    const bool in_pool = is_as_saved ? (page.flags & kRunning) != 0 : placement_ == Placement::kAllInPool;
    const bool on_host = is_as_saved ? (page.flags & kSwapped) != 0 : placement_ == Placement::kAllOnHost;
    const PageCounts one = PageCounts::one_of(page.hold.group);
    if ((in_pool && !fits(kPool, one)) || (on_host && !fits(kHostTier, one)))
      throw Stop{refuse(Reason::kNoPages, "the file is too large: other calls have taken the room that it needs")};
    return {in_pool, on_host};
  }

  // The oldest come first. The newest get the pool, those before them the host tier, and the rest are left out.
  std::pair<bool, bool> tiers_of_idle(const RestoredPage& page) {
    const PageCounts one = PageCounts::one_of(page.hold.group);
    const PageCounts left = std::exchange(idle_left_, idle_left_ - one);
    require(left[page.hold.group] > 0, "it has more pages than it says");
    if (store_.stored().find(page.key, page.hold.group) != kNotStored) return {false, false};
    if (fits(kPool, left)) return {true, false};
    const uint64_t room = store_.tier(kPool).unused_bytes() + store_.tier(kHostTier).unused_bytes();
    return {false, groups_.bytes_of(left) <= room && fits(kHostTier, one)};
  }

  void stage(uint8_t group, const std::byte* plain, PageId page) {
    const PagePlace staged = arrivals_.emplace_back(Arrival{group, plain, staging_.take(group)}).to;
    copies_.push_back({group, engine_.copier.place_of(kPool, group, page), staged});
    staged_bytes_ += groups_[group].page_bytes;
    last_job_ = engine_.last_job;
  }

  void write_pages() {
    for_each_record(arrivals_.size(), [&](size_t i) {
      from_plain(engine_.copier.layout(arrivals_[i].group), arrivals_[i].plain, arrivals_[i].to);
    });
    if (!engine_.await_job(last_job_)) engine_.throw_if_failed();
    engine_.copier.copy(copies_);
    arrivals_.clear();
    copies_.clear();
    staging_.clear();
    staged_bytes_ = 0;
    const std::scoped_lock lock(engine_.mutex);
    written_pages_ = pages_.size();
    engine_.has_moved.notify_all();
  }

  void take_scheduler_page(FieldReader& fields) {
    const PageId page = scheduler_scales_.size();
    require(page < saved_scheduler_pages_, "it has more of the scheduler's pages than it says");
    std::vector<PageScales::Page>& scales =
        scheduler_scales_.emplace_back(cache_.dtype == DType::kFP8 ? cache_.layers : 0);
    for (PageScales::Page& layer : scales) layer = {fields.take<float>(), fields.take<float>(), fields.take()};
    const std::byte* plain = fields.take_bytes(plain_bytes(engine_.copier.layout(0))).data();
    const std::scoped_lock lock(engine_.mutex);
    stage(0, plain, page);
  }

  // They had never been used, so they were zeros. If they cannot be again, the backend has failed.
  void clear_scheduler_pages() try {
    staging_.clear();
    const PagePlace zeros = staging_.take(0);
    std::memset(zeros.first_layer, 0, groups_[0].page_bytes);
    copies_.clear();
    for (PageId page = 0; page < scheduler_scales_.size(); ++page)
      copies_.push_back({0, engine_.copier.place_of(kPool, 0, page), zeros});
    engine_.copier.copy(copies_);
  } catch (const std::exception& error) {
    engine_.batcher.report_failure(error.what());
  }

  void take_name(FieldReader& fields) {
    Name name{.lease = std::chrono::milliseconds(fields.take<int64_t>()), .tag = fields.take<uint64_t>()};
    name.lineage = take_lineage(fields);
    name.is_detached = fields.take() != 0;
    const std::span<const std::byte> text = fields.take_bytes(fields.left());
    name.text.assign(reinterpret_cast<const char*>(text.data()), text.size());
    require(
        !validate_name(name.text) && !validate_lease(name.lease) && (names_.empty() || names_.back().text < name.text),
        "a name is wrong");
    names_.push_back(std::move(name));
  }

  void take_sequence(FieldReader& fields) {
    const auto id = fields.take<SequenceId>();
    Sequence sequence{.lineage = take_lineage(fields)};
    const auto [in_scheduler_pages, is_swapped, is_adopted, is_orphan] = fields.take<std::array<uint8_t, 4>>();
    sequence.is_swapped = in_scheduler_pages == 0 &&
                          (placement_ == Placement::kAsSaved ? is_swapped != 0 : placement_ == Placement::kAllOnHost);
    sequence.is_adopted = is_adopted != 0 && in_scheduler_pages == 0;
    sequence.is_orphan = is_orphan != 0;
    sequence.publishable = fields.take();
    const uint32_t layers = in_scheduler_pages != 0 ? 0 : cache_.layers;
    for (std::vector<uint32_t>* by_layer : {&sequence.lengths, &sequence.seen_from}) {
      while (by_layer->size() < layers) by_layer->push_back(fields.take());
    }
    sequence.encoding = take_encoding(fields, layers);
    require(in_scheduler_pages == 0 || has_scheduler_pages_, "a sequence is in pages that the file lacks");
    for (uint8_t group = 0; group < groups_.size(); ++group) take_table(fields, sequence, group);
    require(!names_.empty() && names_.back().sequences.emplace(id, std::move(sequence)).second,
            "a sequence has no name, or comes twice");
  }

  void take_table(FieldReader& fields, Sequence& sequence, uint8_t group) {
    Table& table = sequence.tables.emplace_back();
    table.first = fields.take();
    const uint32_t size = fields.take();
    const Limits& limits = engine_.config.limits;
    entries_ += size;
    if (size > divide_up(limits.context, cache_.page_size) || entries_ > limits.table_entries) {
      throw Stop{
          refuse(Reason::kOverLimit,
                 "the file is too large: its tables are longer than limits.context or limits.table_entries allows")};
    }
    const bool has_window = groups_[group].window.hides_any() && !sequence.in_scheduler_pages();
    require(table.first <= (has_window ? size : 0), "a table starts where it cannot");
    std::vector<PageId> pages(table.first);
    while (pages.size() < size) {
      const uint32_t number = fields.take();
      pages.push_back(sequence.in_scheduler_pages() ? number : page_of(sequence, group, number));
      require(!sequence.in_scheduler_pages() || number < saved_scheduler_pages_,
              "a table has a page that the file lacks");
    }
    table.pages.write(0, pages);
    if (sequence.in_scheduler_pages()) return;
    for (const uint32_t layer : groups_[group].layers) {
      const uint64_t length = sequence.lengths[layer];
      require(length >= uint64_t{table.first} * cache_.page_size && length <= uint64_t{size} * cache_.page_size &&
                  sequence.seen_from[layer] <= length,
              "a length is outside its table");
    }
  }

  PageId page_of(const Sequence& sequence, uint8_t group, uint32_t number) const {
    require(number < std::min(sequence_pages_, pages_.size()) && pages_[number].hold.group == group,
            "a table has a page that the file lacks");
    const Hold& hold = pages_[number].hold;
    require(sequence.is_swapped ? hold.on_host != kNotStored : hold.in_pool != kNoPage,
            "a page is not in its sequence's tier");
    return sequence.is_swapped ? hold.on_host : hold.in_pool;
  }

  void install(std::optional<Handle> into) {
    const std::scoped_lock lock(engine_.mutex);
    if (into) keep_one_name(*into);
    if (Objection objection = check_names()) throw Stop{*std::move(objection)};

    for (Name& saved : names_) {
      const std::optional<Handle> known = engine_.names.handle_of(saved.text);
      Name& name = *engine_.names.find(known ? *known : engine_.names.open(saved.text, saved.lease, false).handle);
      if (known) {
        name.lineage.changes += !saved.sequences.empty();
      } else {
        name.tag = saved.tag;
        name.lineage = saved.lineage;
        name.is_detached = saved.is_detached;
      }
      for (auto& [id, sequence] : saved.sequences) {
        sequence.is_orphan &= !known;
        keeper_.insert(name.sequences, id, std::move(sequence));
      }
      contents_.sequences += saved.sequences.size();
    }
    contents_.names = names_.size();
    publish_pages();
    install_scheduler_scales();
    keeper_.has_used_scheduler_pages |= has_scheduler_pages_;
    keeper_.hand_over();
    store_.note_write();
    is_installed_ = true;
  }

  void keep_one_name(Handle handle) {
    const Name* own = engine_.names.find(handle);
    if (!own) throw Stop{engine_.names.stale(handle)};
    if (names_.size() == 1) names_[0].text = own->text;
    const size_t saved = names_.size();
    std::erase_if(names_, [&](const Name& name) { return name.text != own->text; });
    if (saved > 1 && names_.empty())
      throw Stop{malformed("the file has {} names, and none of them is this one", saved)};
  }

  Objection check_names() const {
    Room room;
    size_t names = engine_.names.size();
    for (const Name& saved : names_) {
      const std::optional<Handle> known = engine_.names.handle_of(saved.text);
      names += known ? 0 : 1;
      for (const auto& [id, sequence] : saved.sequences) {
        if (known && engine_.names.at(*known).sequences.contains(id))
          return refuse(Reason::kSequenceExists, "the file has sequence {} of a name that has one already", id);
        ++room.sequences;
        for (const Table& table : sequence.tables) room.entries += std::ssize(table.pages.entries());
      }
    }
    if (const uint32_t most = engine_.config.limits.names; names > most)
      return refuse(Reason::kNoSlots, "the file makes {} names in all, but the limit is {}", names, most);
    return first_of(keeper_.check_room(room), engine_.check_not_draining());
  }

  void publish_pages() {
    std::vector<std::vector<const RestoredPage*>> by_encoding(encodings_.size());
    for (const RestoredPage& page : pages_) {
      if ((page.flags & kPublished) != 0 && page.hold.is_held()) by_encoding[page.encoding].push_back(&page);
    }
    for (size_t i = 0; i < encodings_.size(); ++i) {
      store_.publish(encodings_[i], [&](auto publish_page) {
        for (const RestoredPage* page : by_encoding[i]) {
          const auto [group, in_pool, on_host] = page->hold;
          if (store_.stored().find(page->key, group) != kNotStored) continue;
          publish_page(on_host != kNotStored ? on_host : store_.store(in_pool), page->key, page->depth);
          ++contents_.published_pages;
        }
      });
    }
  }

  void install_scheduler_scales() {
    for (PageId page = 0; page < scheduler_scales_.size(); ++page) {
      for (uint32_t layer = 0; layer < scheduler_scales_[page].size(); ++layer) {
        const PageScales::Page& scales = scheduler_scales_[page][layer];
        if (scales.k != 0) keeper_.page_scales().restore(layer, page, scales);
      }
    }
  }

  EngineState& engine_;
  const CacheConfig& cache_;
  SequenceKeeper& keeper_;
  const LayerGroups& groups_;
  PageStore& store_;
  Contents contents_;

  // What the file has said so far.
  bool has_shape_ = false;
  Kind last_place_ = Kind::kShape;
  size_t sequence_pages_ = 0;  // which come first
  PageCounts idle_left_;
  uint32_t saved_scheduler_pages_ = 0;
  Placement placement_ = Placement::kAsSaved;
  std::vector<Encoding> encodings_;
  std::vector<RestoredPage> pages_;
  std::vector<std::vector<PageScales::Page>> scheduler_scales_;  // by page, and then by layer
  std::vector<Name> names_;
  uint64_t entries_ = 0;
  uint64_t kept_bytes_ = 0;

  size_t first_idle_page_ = 0;  // that has not been given back
  size_t written_pages_ = 0;

  // The pages that are yet to be written.
  Staging staging_;
  std::vector<Arrival> arrivals_;
  std::vector<PageCopier::Copy> copies_;
  uint64_t staged_bytes_ = 0;
  uint64_t last_job_ = 0;  // that may have used them

  bool has_scheduler_pages_ = false;
  bool is_installed_ = false;
};

}  // namespace

Result<Contents> restore(EngineState& engine, const Source& source, std::optional<Handle> into) try {
  engine.throw_if_failed();
  return Restorer(engine).run(source, into);
} catch (Stop& stop) {
  return std::move(stop.refusal);
}

}  // namespace attnd::save
