// An input is a whole file, and then a list of edits to a good one, whose checksums are made right again.
#include "attnd/runtime/engine.h"
#include "attnd/runtime/save/records.h"
#include "attnd/tests/fuzz/require.h"

namespace attnd::fuzz {
namespace {

using Bytes = std::vector<std::byte>;

Source source_of(std::span<const std::byte> rest) {
  return [rest](std::span<std::byte> to) mutable {
    const size_t count = std::min(to.size(), rest.size());
    std::copy_n(std::exchange(rest, rest.subspan(count)).begin(), count, to.begin());
    return count;
  };
}

// With two layer groups, or with one and the scheduler's pages.
class Cache {
 public:
  explicit Cache(bool has_groups) : config_(config_of(has_groups)) {
    Engine engine(config_);
    const Handle handle = engine.open("name").value().handle;
    const std::vector<PageKey> keys = {{std::byte{1}}, {std::byte{2}}, {std::byte{3}}};
    for (const uint32_t tokens : {5, 1}) append(engine, handle, {.sequence = 1, .tokens = tokens, .at_end = true});
    engine.publish(handle, 1, keys).value();
    engine.fork(handle, 1, std::array<SequenceId, 2>{2, 3}, 5).value();
    engine.swap_out(handle, std::array<SequenceId, 1>{2}).value();
    engine.release(handle, std::array<SequenceId, 1>{1}).value();
    if (!has_groups) append(engine, handle, {.sequence = 4, .page_table = PageTable{0, std::array<PageId, 1>{1}}});

    Bytes file;
    engine.save([&](auto bytes) { file.insert(file.end(), bytes.begin(), bytes.end()); }).value();
    const Source source = source_of(file);
    good_.read_header(source);
    while (good_.size() == 0 || good_.kind(good_.size() - 1) != save::Kind::kEnd) good_.read_record(source, UINT64_MAX);
  }

  // An edit is a record, a place in it, a byte to put there, and what else to do to the record.
  Bytes edited(std::span<const uint8_t> edits) {
    std::vector<std::pair<save::Kind, Bytes>> records;
    for (size_t i = 0; i < good_.size(); ++i)
      records.emplace_back(good_.kind(i), Bytes(good_.payload(i).begin(), good_.payload(i).end()));
    for (; edits.size() >= 4 && !records.empty(); edits = edits.subspan(4)) {
      const auto record = records.begin() + static_cast<ptrdiff_t>(edits[0] % records.size());
      if (edits[1] < record->second.size()) record->second[edits[1]] = std::byte{edits[2]};
      switch (edits[3]) {
        case 1: records.erase(record); break;
        case 2: records.insert(record, std::pair(*record)); break;
        case 3: record->second.resize(edits[1]); break;
        case 4: record->first = static_cast<save::Kind>(edits[2]); break;
        default: break;
      }
    }
    save::Batch batch;
    batch.start_file();
    for (const auto& [kind, payload] : records) {
      batch.add(kind, save::Fields().add_bytes(payload));
      batch.seal(batch.size() - 1);
    }
    return {batch.bytes().begin(), batch.bytes().end()};
  }

  // Whatever is accepted must be safe to use.
  void try_to_restore(std::span<const std::byte> file) {
    if (!engine_) engine_.emplace(config_);
    Engine& engine = *engine_;
    const bool is_accepted = engine.restore(source_of(file)).ok();
    require(is_accepted || (engine.list_names().empty() && engine.drop_prefixes() == 0), "a refusal changes nothing");
    for (const NameInfo& name : engine.list_names()) {
      const Handle handle = engine.open(name.name, {}, /*for_move=*/true).value().handle;
      for (const SequenceInfo& info : engine.list_sequences(handle).value()) {
        append(engine, handle, {.sequence = info.id, .at_end = !info.lengths.empty()});
        std::ignore = engine.publish(handle, info.id, std::vector<PageKey>(2));
        std::ignore = engine.swap_out(handle, {&info.id, 1});
      }
      std::ignore = engine.adopt(handle, 99, std::vector<PageKey>{{std::byte{1}}, {std::byte{2}}, {std::byte{3}}});
      engine.close(handle).value();
    }
    engine.drop_prefixes();
    const Statistics after = engine.statistics();
    require(after.storage.used_bytes + after.storage.host_used_bytes + after.table_entries == 0,
            "every page comes back");
    if (is_accepted && config_.cache.scheduler_pages > 0) engine_.reset();  // they can be restored only once
  }

 private:
  static EngineConfig config_of(bool has_groups) {
    return {.backend = BackendChoice::kCpu,
            .cache = {.dtype = DType::kFP8,
                      .page_size = 2,
                      .pages = 12,
                      .scheduler_pages = has_groups ? 0U : 2U,
                      .by_layer = {{1, 4, 0, has_groups ? 2U : 0U}, {1, 4}},
                      .host_bytes = 4096},
            .limits = {.context = 64, .sequences = 8, .table_entries = 200},
            .cpu_threads = 1};
  }

  static void append(Engine& engine, Handle handle, const Row& row) {
    const std::vector<float> values(size_t{4} * row.tokens, 1);
    const Tensor tensor{DType::kF32, {row.tokens, 1, 4}, std::as_bytes(std::span(values))};
    for (const uint32_t layer : {0, 1})
      std::ignore = engine.submit(handle, {layer, {&row, 1}, tensor, tensor, tensor, {}, CacheScales{}});
  }

  EngineConfig config_;
  save::Batch good_;
  std::optional<Engine> engine_;
};

}  // namespace
}  // namespace attnd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static attnd::fuzz::Cache caches[] = {attnd::fuzz::Cache(true), attnd::fuzz::Cache(false)};
  attnd::fuzz::Cache& cache = caches[size % 2];
  cache.try_to_restore(std::as_bytes(std::span(data, size)));
  cache.try_to_restore(cache.edited({data, size}));
  return 0;
}
