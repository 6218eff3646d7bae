// A restore reads into pages that were unused, and that it holds itself. Only once the whole file has passed its checks
// does any name or prefix get them. A call that is short of pages gets those of prefixes, oldest first.
#include "attnd/common/rounding.h"
#include "attnd/runtime/save/pages.h"
#include "attnd/runtime/save/reader.h"
#include "attnd/runtime/save/save.h"

namespace attnd::save {
namespace {

struct RestoredPage {
  SavedPage saved;
  Hold hold;
};

// Where the pages of sequences go.
enum class Placement : uint8_t { kAsSaved, kAllInPool, kAllOnHost };

class Restorer final : public Borrower, public PageReceiver {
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
    keeper_.cancel(reservation_);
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

  void expect(const PageTotals& totals) override {
    const std::scoped_lock lock(engine_.mutex);
    sequence_pages_ = totals.of_sequences;
    idle_left_ = totals.idle;
    engine_.borrowers.push_back(this);
    choose_placement(totals.running, totals.swapped, totals.both);
    if (totals.of_scheduler == 0) return;
    if (totals.of_scheduler > cache_.scheduler_pages) {
      throw Stop{refuse(Reason::kNoPages,
                        "the file is too large: it has {} of the scheduler's pages, but this cache has {}",
                        totals.of_scheduler, cache_.scheduler_pages)};
    }
    if (keeper_.has_used_scheduler_pages || keeper_.is_restoring_scheduler_pages) {
      throw Stop{
          refuse(Reason::kSequenceExists, "the file has the scheduler's pages, but this cache has used its own")};
    }
    has_scheduler_pages_ = keeper_.is_restoring_scheduler_pages = true;
  }

  void take(const SavedPage& page, const std::byte* plain) override {
    if (staged_bytes_ >= Batch::kBytes) flush();
    const uint8_t group = page.group;
    const std::scoped_lock lock(engine_.mutex);
    const auto [in_pool, on_host] = page.is_idle() ? tiers_of_idle(page) : tiers_of_held(page);
    if (!in_pool && !on_host) return;
    Hold& hold = pages_.emplace_back(RestoredPage{page, {group}}).hold;
    if (in_pool) stage(group, plain, hold.in_pool = store_.take(group));
    if (!on_host) return;
    hold.on_host = store_.take_on_host(group, hold.in_pool);
    arrivals_.push_back(
        {group, plain, engine_.copier.place_of(kHostTier, group, store_.stored()[hold.on_host].in[kHostTier])});
  }

  void take_scheduler_page(PageId page, const std::byte* plain) override {
    if (staged_bytes_ >= Batch::kBytes) flush();
    const std::scoped_lock lock(engine_.mutex);
    stage(0, plain, page);
    ++scheduler_pages_;
  }

  void flush() override {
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
    engine_.borrower_has_progressed.notify_all();
  }

  Contents run(const Source& source, std::optional<Handle> into, const Confirmation& confirm) {
    saved_ = read_file(source, engine_.config, groups_, *this);
    for (Name& name : saved_.names) {
      for (auto& [id, sequence] : name.sequences) give_pages(sequence);
    }
    EngineState::Lock lock(engine_.mutex);
    if (confirm) {
      keeper_.reserve(admit(into), reservation_);
      lock.unlock();
      confirm();
      lock.lock();
      keeper_.cancel(reservation_);
    }
    admit(into);
    return install();
  }

 private:
  // A page's bytes in a record, and where they go.
  struct Arrival {
    uint8_t group;
    const std::byte* plain;
    PagePlace to;
  };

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

  // These two say whether it goes to the pool, and whether to the host tier.
  std::pair<bool, bool> tiers_of_held(const SavedPage& page) const {
    const bool is_as_saved = placement_ == Placement::kAsSaved;
    const bool in_pool = is_as_saved ? (page.flags & kRunning) != 0 : placement_ == Placement::kAllInPool;
    const bool on_host = is_as_saved ? (page.flags & kSwapped) != 0 : placement_ == Placement::kAllOnHost;
    const PageCounts one = PageCounts::one_of(page.group);
    if ((in_pool && !fits(kPool, one)) || (on_host && !fits(kHostTier, one)))
      throw Stop{refuse(Reason::kNoPages, "the file is too large: other calls have taken the room that it needs")};
    return {in_pool, on_host};
  }

  // The oldest come first. The newest get the pool, those before them the host tier, and the rest are left out.
  std::pair<bool, bool> tiers_of_idle(const SavedPage& page) {
    const PageCounts one = PageCounts::one_of(page.group);
    const PageCounts left = std::exchange(idle_left_, idle_left_ - one);
    if (store_.stored().find(page.key, page.group) != kNotStored) return {false, false};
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

  // They had never been used, so they were zeros. If they cannot be again, the backend has failed.
  void clear_scheduler_pages() try {
    staging_.clear();
    const PagePlace zeros = staging_.take(0);
    std::memset(zeros.first_layer, 0, groups_[0].page_bytes);
    copies_.clear();
    for (PageId page = 0; page < scheduler_pages_; ++page)
      copies_.push_back({0, engine_.copier.place_of(kPool, 0, page), zeros});
    engine_.copier.copy(copies_);
  } catch (const std::exception& error) {
    engine_.batcher.report_failure(error.what());
  }

  // In place of their numbers in the file.
  void give_pages(Sequence& sequence) const {
    if (sequence.in_scheduler_pages()) return;
    if (placement_ != Placement::kAsSaved) sequence.is_swapped = placement_ == Placement::kAllOnHost;
    for (Table& table : sequence.tables) {
      std::vector<PageId> pages(table.held().size());
      std::ranges::transform(table.held(), pages.begin(), [&](uint32_t number) {
        return sequence.is_swapped ? pages_[number].hold.on_host : pages_[number].hold.in_pool;
      });
      table.pages.write(table.first, pages);
    }
  }

  void keep_one_name(Handle handle) {
    const Name* own = engine_.names.find(handle);
    if (!own) throw Stop{engine_.names.stale(handle)};
    if (saved_.names.size() == 1) saved_.names[0].text = own->text;
    const size_t saved = saved_.names.size();
    std::erase_if(saved_.names, [&](const Name& name) { return name.text != own->text; });
    if (saved > 1 && saved_.names.empty())
      throw Stop{malformed("the file has {} names, and none of them is this one", saved)};
  }

  // Returns the room that the sequences take, beside their pages.
  Room admit(std::optional<Handle> into) {
    if (into) keep_one_name(*into);
    Room room;
    size_t names = engine_.names.size();
    for (const Name& saved : saved_.names) {
      const std::optional<Handle> known = engine_.names.handle_of(saved.text);
      names += known ? 0 : 1;
      for (const auto& [id, sequence] : saved.sequences) {
        if (known && engine_.names.at(*known).sequences.contains(id))
          throw Stop{refuse(Reason::kSequenceExists, "the file has sequence {} of a name that has one already", id)};
        ++room.sequences;
        for (const Table& table : sequence.tables) room.entries += std::ssize(table.pages.entries());
      }
    }
    if (const uint32_t most = engine_.config.limits.names; names > most)
      throw Stop{refuse(Reason::kNoSlots, "the file makes {} names in all, but the limit is {}", names, most)};
    if (Objection objection = first_of(keeper_.check_room(room), engine_.check_not_draining()))
      throw Stop{*std::move(objection)};
    return room;
  }

  Contents install() {
    Contents contents{.names = saved_.names.size(), .bytes = saved_.bytes};
    for (Name& saved : saved_.names) {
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
      contents.sequences += saved.sequences.size();
    }
    contents.published_pages = publish_pages();
    install_scheduler_scales();
    keeper_.has_used_scheduler_pages |= has_scheduler_pages_;
    keeper_.hand_over();
    store_.note_write();
    is_installed_ = true;
    return contents;
  }

  // Returns how many have keys that are new to the cache.
  uint64_t publish_pages() {
    const uint64_t before = store_.stored().published();
    std::vector<std::vector<const RestoredPage*>> by_encoding(saved_.encodings.size());
    for (const RestoredPage& page : pages_) {
      if ((page.saved.flags & kPublished) != 0 && page.hold.is_held())
        by_encoding[page.saved.encoding].push_back(&page);
    }
    for (size_t i = 0; i < by_encoding.size(); ++i) {
      store_.publish(saved_.encodings[i], [&](auto publish_page) {
        for (const RestoredPage* page : by_encoding[i]) {
          const auto [group, in_pool, on_host] = page->hold;
          const StoredId id = on_host != kNotStored ? on_host : store_.store(in_pool);
          publish_page(id, page->saved.key, store_.stored().find(page->saved.key, group), page->saved.depth);
        }
      });
    }
    return store_.stored().published() - before;
  }

  void install_scheduler_scales() {
    for (PageId page = 0; page < saved_.scheduler_scales.size(); ++page) {
      for (uint32_t layer = 0; layer < saved_.scheduler_scales[page].size(); ++layer) {
        const PageScales::Page& scales = saved_.scheduler_scales[page][layer];
        if (scales.k != 0) keeper_.page_scales().restore(layer, page, scales);
      }
    }
  }

  EngineState& engine_;
  const CacheConfig& cache_;
  SequenceKeeper& keeper_;
  const LayerGroups& groups_;
  PageStore& store_;

  Placement placement_ = Placement::kAsSaved;
  size_t sequence_pages_ = 0;  // which come first
  PageCounts idle_left_;
  std::vector<RestoredPage> pages_;
  uint32_t scheduler_pages_ = 0;
  SavedCache saved_;
  Reservation reservation_;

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

Result<Contents> restore(EngineState& engine, const Source& source, std::optional<Handle> into,
                         const Confirmation& confirm) try {
  engine.throw_if_failed();
  return Restorer(engine).run(source, into, confirm);
} catch (Stop& stop) {
  return std::move(stop.refusal);
}

}  // namespace attnd::save
