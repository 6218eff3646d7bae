// The sequences are saved as they were at one moment: the save holds their pages as a fork would, and lets go of each
// once it is read. It starts with the pages that steps are about to write to. Idle prefixes are held only while they
// are read. A call that is short of pages waits for those two kinds.
#include "attnd/runtime/save/save.h"

#include <deque>
#include <future>

#include "attnd/runtime/save/pages.h"

namespace attnd::save {
namespace {

struct PageToSave {
  Hold hold;
  uint32_t flags = 0;
  std::vector<uint32_t> tokens;  // as for `to_plain`
  PageKey key = {};              // of an idle one, by which it is found when its turn comes
};

void add_lineage(Fields& fields, const Lineage& lineage) {
  fields.add(lineage.id).add(lineage.changes).add(lineage.copied_at.value_or(UINT64_MAX));
}

class Saver final : public Borrower {
 public:
  explicit Saver(EngineState& engine)
      : engine_(engine),
        cache_(engine.config.cache),
        groups_(engine.keeper.groups()),
        store_(engine.keeper.store()),
        staging_(engine) {}
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  ~Saver() {
    const std::scoped_lock lock(engine_.mutex);
    engine_.borrowers.remove(this);
    let_go(pages_.size());
    // As after a release, the last pages of a prompt are to be evicted first.
    std::ranges::sort(outlived_, std::greater(), [&](StoredId id) { return store_.stored()[id].depth; });
    for (const StoredId id : outlived_) store_.touch(id);
  }

  Answer ask_for_pages() override {
    return pages_read_ < open_pages_ || next_page_ > std::max(pages_read_, sequence_pages_) ? Answer::kSoon
                                                                                            : Answer::kNo;
  }

  // One batch is filled while the one before it is written.
  Result<Contents> run(const Sink& sink, std::optional<Handle> only) {
    if (Objection objection = take_snapshot(only)) return *std::move(objection);
    Batch batches[2];
    batches[0].start_file();
    add(batches[0], Kind::kShape, shape_);
    bool is_over = fill(batches[0]);
    for (size_t turn = 0, bytes = 0;; turn ^= 1) {
      std::future<bool> next;
      batches[turn ^ 1].follow(batches[turn]);
      if (!is_over) next = std::async(std::launch::async, [&] { return fill(batches[turn ^ 1]); });
      sink(batches[turn].bytes());
      bytes += batches[turn].bytes().size();
      if (is_over) return Contents{contents_.names, contents_.sequences, contents_.published_pages, bytes};
      is_over = next.get();
    }
  }

 private:
  // A record whose page is still to be put at its end.
  struct Unfinished {
    size_t record;
    uint8_t group;
    PagePlace place;
    std::span<const uint32_t> tokens;
  };

  Objection take_snapshot(std::optional<Handle> only) {
    EngineState::Lock lock(engine_.mutex);
    if (only && !engine_.names.find(*only)) return engine_.names.stale(*only);
    const std::vector<Handle> handles = only ? std::vector{*only} : engine_.names.handles();
    for (const Handle handle : handles) {
      for (const auto& [id, sequence] : engine_.names.at(handle).sequences) note_open_pages(sequence);
    }
    open_pages_ = pages_.size();
    for (const Handle handle : handles) note_name(engine_.names.at(handle));
    sequence_pages_ = pages_.size();
    if (!only && engine_.keeper.has_used_scheduler_pages) scheduler_pages_ = cache_.scheduler_pages;
    engine_.borrowers.push_back(this);
    note_idle_pages(lock);
    engine_.await_move(lock, store_.queued_moves());
    lock.unlock();

    shape_ = shape_fields(cache_);
    shape_.add(scheduler_pages_);
    std::vector<std::array<uint64_t, 4>> counts(groups_.size());  // by group, and by flags
    for (const PageToSave& page : pages_) ++counts[page.hold.group][page.flags];
    for (const auto& by_flags : counts) shape_.add(by_flags);
    return {};
  }

  // Those that its next append, or a short rewind, writes to.
  void note_open_pages(const Sequence& sequence) {
    if (sequence.in_scheduler_pages() || sequence.is_swapped) return;
    const uint32_t first = std::max(std::ranges::min(sequence.lengths) / cache_.page_size, 1U) - 1;
    for (uint32_t group = 0; group < sequence.tables.size(); ++group) {
      const Table& table = sequence.tables[group];
      for (uint32_t entry = std::max(table.first, first); entry < table.size(); ++entry)
        note_page(sequence, group, entry);
    }
  }

  void note_name(const Name& name) {
    Fields& fields = tail_.emplace_back(Kind::kName, Fields()).second;
    fields.add(static_cast<uint64_t>(name.lease.count())).add(name.tag);
    add_lineage(fields, name.lineage);
    fields.add(uint32_t{name.is_detached}).add_bytes(std::as_bytes(std::span(name.text)));
    for (const auto& [id, sequence] : name.sequences) note_sequence(id, sequence);
    ++contents_.names;
  }

  void note_sequence(SequenceId id, const Sequence& sequence) {
    Fields& fields = tail_.emplace_back(Kind::kSequence, Fields()).second;
    fields.add(id);
    add_lineage(fields, sequence.lineage);
    for (const bool flag :
         {sequence.in_scheduler_pages(), sequence.is_swapped, sequence.is_adopted, sequence.is_orphan})
      fields.add(uint8_t{flag});
    fields.add(sequence.publishable());
    fields.add_bytes(std::as_bytes(std::span(sequence.lengths)))
        .add_bytes(std::as_bytes(std::span(sequence.seen_from)));
    add_encoding(fields, sequence.encoding);
    for (uint32_t group = 0; group < sequence.tables.size(); ++group) {
      const Table& table = sequence.tables[group];
      fields.add(table.first).add(static_cast<uint32_t>(table.size()));
      for (uint32_t entry = table.first; entry < table.size(); ++entry)
        fields.add(sequence.in_scheduler_pages() ? table.pages[entry] : note_page(sequence, group, entry));
    }
    if (sequence.in_scheduler_pages()) scheduler_pages_ = cache_.scheduler_pages;
    ++contents_.sequences;
  }

  // Returns its number in the file.
  uint32_t note_page(const Sequence& sequence, uint8_t group, uint32_t entry) {
    const PageId held = sequence.tables[group].pages[entry];
    const StoredId stored = sequence.is_swapped ? held : store_.stored_as(held);
    const auto [found, is_new] =
        numbers_.try_emplace(stored != kNotStored ? uint64_t{stored} << 32 : held, pages_.size());
    const std::vector<uint32_t>& layers = groups_[group].layers;
    if (is_new) {
      pages_.push_back({.hold = {group}, .tokens = std::vector<uint32_t>(layers.size())});
      sequence.is_swapped ? store_.share_on_host(pages_.back().hold.on_host = held)
                          : store_.share(pages_.back().hold.in_pool = held);
    }
    PageToSave& page = pages_[found->second];
    page.flags |= sequence.is_swapped ? kSwapped : kRunning;
    const uint32_t start = entry * cache_.page_size;
    for (size_t i = 0; i < page.tokens.size(); ++i)
      page.tokens[i] = std::max(page.tokens[i], std::max(sequence.lengths[layers[i]], start) - start);
    if (std::ranges::all_of(page.tokens, [&](uint32_t tokens) { return tokens >= cache_.page_size; }))
      page.tokens = std::vector<uint32_t>();
    return found->second;
  }

  // The published pages that the sequences do not have, in the order that they would be evicted in. Other calls get the
  // lock meanwhile, so the walk may lose its place in a queue. The pages that it then misses come last.
  void note_idle_pages(EngineState::Lock& lock) {
    constexpr uint32_t kAtOnce = 1024;
    const StoredPages& records = store_.stored();
    const StoredId end = records.end();
    std::vector<bool> is_noted(end);
    for (const PageToSave& page : pages_) is_noted[page.hold.stored_as(store_)] = true;
    uint32_t visits = 0;
    const auto note = [&](StoredId id) {
      if (!is_noted[id] && records[id].is_published())
        pages_.push_back({.hold = {records[id].group}, .key = records[id].key});
      is_noted[id] = true;
      if (++visits % kAtOnce == 0) EngineState::let_others_in(lock);
    };
    for (const Tier tier : {kHostTier, kPool}) {
      for (StoredId id = records.oldest(tier), left = end; id != kNotStored && left-- > 0;) {
        if (id < end) note(id);
        id = records[id].queue == tier ? records[id].newer : records.oldest(tier);
      }
    }
    for (StoredId id = end; id-- > 0;) note(id);
  }

  void let_go(size_t end) {
    for (; pages_read_ < end; ++pages_read_) {
      Hold& hold = pages_[pages_read_].hold;
      const StoredId id = pages_read_ < sequence_pages_ ? hold.stored_as(store_) : kNotStored;
      hold.let_go(store_);
      if (store_.stored()[id].queue != kNoTier && id != kNotStored) outlived_.push_back(id);
    }
    engine_.borrower_has_progressed.notify_all();
  }

  static void add(Batch& batch, Kind kind, const Fields& fields) {
    batch.add(kind, fields);
    batch.seal(batch.size() - 1);
  }

  // Returns whether the file ends with it.
  bool fill(Batch& batch) {
    std::vector<Unfinished> unfinished;
    std::vector<PageCopier::Copy> copies;
    uint64_t bytes = 0;
    const auto add_page = [&](Kind kind, const Fields& fields, uint8_t group, Tier tier, PageId page,
                              std::span<const uint32_t> tokens) {
      PagePlace place = engine_.copier.place_of(tier, group, page);
      if (tier == kPool) place = copies.emplace_back(PageCopier::Copy{group, staging_.take(group), place}).to;
      unfinished.push_back({batch.size(), group, place, tokens});
      batch.add(kind, fields, plain_bytes(engine_.copier.layout(group)));
      bytes += groups_[group].page_bytes;
    };

    staging_.clear();
    EngineState::Lock lock(engine_.mutex);
    for (; next_page_ < pages_.size() && !is_full(batch, bytes); ++next_page_) {
      PageToSave& page = pages_[next_page_];
      if (page.flags == 0 && !hold_idle(page)) continue;
      const StoredPage& stored = store_.stored()[page.hold.stored_as(store_)];
      const Fields fields = fields_of(page, stored, batch);
      const bool is_in_pool = page.hold.in_pool != kNoPage;
      add_page(Kind::kPage, fields, page.hold.group, is_in_pool ? kPool : kHostTier,
               is_in_pool ? page.hold.in_pool : stored.in[kHostTier],
               stored.is_published() ? std::span<uint32_t>() : page.tokens);
    }
    for (; next_scheduler_page_ < scheduler_pages_ && !is_full(batch, bytes); ++next_scheduler_page_)
      add_page(Kind::kSchedulerPage, scales_of(next_scheduler_page_), 0, kPool, next_scheduler_page_, {});
    const uint64_t last_job = engine_.last_job;
    lock.unlock();

    if (!engine_.await_job(last_job)) engine_.throw_if_failed();
    engine_.copier.copy(copies);
    for_each_record(unfinished.size(), [&](size_t i) {
      const auto& [record, group, place, tokens] = unfinished[i];
      const abi::PoolLayout& layout = engine_.copier.layout(group);
      to_plain(layout, place, tokens, batch.payload(record).last(plain_bytes(layout)).data());
      batch.seal(record);
    });
    lock.lock();
    let_go(next_page_);
    lock.unlock();

    if (is_full(batch, bytes)) return false;
    for (; !tail_.empty() && !batch.is_full(); tail_.pop_front()) add(batch, tail_.front().first, tail_.front().second);
    if (tail_.empty()) add(batch, Kind::kEnd, {});
    return tail_.empty();
  }

  // False if it has been evicted. One that is on its way to the pool is still whole on the host.
  bool hold_idle(PageToSave& page) {
    const StoredId id = store_.stored().find(page.key, page.hold.group);
    if (id == kNotStored) return false;
    const StoredPage& stored = store_.stored()[id];
    const bool is_in_pool = stored.in[kPool] != kNoPage && stored.bound_for != kPool;
    is_in_pool ? store_.share(page.hold.in_pool = stored.in[kPool]) : store_.share_on_host(page.hold.on_host = id);
    return true;
  }

  Fields fields_of(const PageToSave& page, const StoredPage& stored, Batch& batch) {
    Fields fields;
    fields.add(uint32_t{page.hold.group}).add(page.flags | (stored.is_published() ? kPublished : 0U));
    if (!stored.is_published()) return fields;
    const auto [encoding, is_new] = encodings_.try_emplace(stored.encoding->first, encodings_.size());
    if (is_new) {
      Fields own;
      add_encoding(own, encoding->first);
      add(batch, Kind::kEncoding, own);
    }
    ++contents_.published_pages;
    return fields.add(encoding->second).add(stored.depth).add(stored.key);
  }

  Fields scales_of(PageId page) const {
    Fields fields;
    for (uint32_t layer = 0; cache_.dtype == DType::kFP8 && layer < cache_.layers; ++layer) {
      const auto [k, v, slots] = engine_.keeper.page_scales().at(layer, page, {});
      fields.add(k).add(v).add(slots);
    }
    return fields;
  }

  EngineState& engine_;
  const CacheConfig& cache_;
  const LayerGroups& groups_;
  PageStore& store_;
  Staging staging_;
  Contents contents_;

  Fields shape_;
  std::deque<PageToSave> pages_;
  size_t open_pages_ = 0;                           // which come first
  size_t sequence_pages_ = 0;                       // those included
  std::unordered_map<uint64_t, uint32_t> numbers_;  // by StoredId in the high half, or else by page
  uint32_t scheduler_pages_ = 0;
  std::deque<std::pair<Kind, Fields>> tail_;

  size_t next_page_ = 0;
  size_t pages_read_ = 0;
  std::vector<StoredId> outlived_;  // published pages whose sequences have gone since the snapshot
  uint32_t next_scheduler_page_ = 0;
  std::map<Encoding, uint32_t> encodings_;
};

}  // namespace

Result<Contents> save(EngineState& engine, const Sink& sink, std::optional<Handle> only) {
  engine.throw_if_failed();
  return Saver(engine).run(sink, only);
}

}  // namespace attnd::save
