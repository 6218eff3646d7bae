// Random calls of several names on layer groups, in a pool and a host tier that are too small, against a plain model.
#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <numeric>

#include "attnd/runtime/engine_state.h"
#include "attnd/tests/engine/harness/setup.h"
#include "attnd/tests/reference/random.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kSmallPage = 8;
constexpr uint32_t kIds = 5;

// Each is a hash of all tokens so far. There are only two kinds of token, and one is rare, so prefixes often recur.
using History = std::vector<uint64_t>;

uint64_t next_token(const History& before, uint32_t kind) {
  return reference::Random((before.empty() ? 0 : before.back()) * 2 + kind).bits();
}

float value_of(uint64_t token, uint32_t layer) { return static_cast<float>((token + layer) % 199); }

std::vector<PageKey> keys_of(const History& tokens) {
  std::vector<PageKey> keys(tokens.size() / kSmallPage);
  for (size_t i = 0; i < keys.size(); ++i)
    std::memcpy(keys[i].data(), &tokens[(i + 1) * kSmallPage - 1], sizeof(uint64_t));
  return keys;
}

std::span<const float> floats_of(const std::optional<Tensor>& tensor) {
  return {reinterpret_cast<const float*>(tensor->data.data()), tensor->data.size() / sizeof(float)};
}

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

// One name. It runs on a thread of its own, so it throws where a case would fail.
class Client {
 public:
  Client(Engine& engine, uint64_t seed)
      : engine_(engine),
        cache_(engine.describe().cache),
        handle_(engine.open(std::to_string(seed)).value().handle),
        random_(seed) {}

  void call() {
    const SequenceId id = random_.between(0, kIds - 1);
    const uint32_t choice = random_.between(0, 19);
    if (!held_.contains(id)) return choice < 8 ? adopt(id) : choice < 14 ? fork(id) : append(id, 0);
    const uint32_t length = held_[id].size();
    if (choice < 8 && length < 200) return append(id, length);
    if (choice < 10) return append(id, length - random_.between(0, std::min(length, 30U)));
    if (choice < 13) return note("publish", engine_.publish(handle_, id, keys_of(held_[id])));
    if (choice < 15) return note("swap_out", engine_.swap_out(handle_, {&id, 1}));
    if (choice < 16) return keep_path(id);
    if (choice < 17) return check(engine_, handle_, id);
    engine_.release(handle_, {&id, 1}).value();
    held_.erase(id);
  }

  void check_saved(Engine& other) {
    std::vector<std::byte> file;
    engine_.save([&](auto bytes) { file.insert(file.end(), bytes.begin(), bytes.end()); }, handle_).value();
    std::span<const std::byte> rest = file;
    const auto source = [&](std::span<std::byte> to) {
      const size_t count = std::min({to.size(), rest.size(), size_t{5000}});
      std::copy_n(std::exchange(rest, rest.subspan(count)).begin(), count, to.begin());
      return count;
    };
    const Handle handle = other.open(std::to_string(random_.bits())).value().handle;
    require(other.restore(source, handle).value().sequences == held_.size(), "a restore has every sequence");
    for (const auto& [id, tokens] : held_) check(other, handle, id);
    other.close(handle).value();
    other.drop_prefixes();
  }

  void close() { engine_.close(handle_).value(); }

  std::map<std::string, uint32_t> counts;  // of the calls that were accepted, and of refusals

 private:
  template <typename T>
  bool accepts(const char* call, const Result<T>& result) {
    ++counts[result.ok() ? call : name_of(result.refusal().reason)];
    if (result.ok() || result.refusal().reason == Reason::kNoPages) return result.ok();
    require(result.refusal().message.find("has freed") != std::string::npos, result.refusal().message);
    return false;
  }

  template <typename T>
  void note(const char* call, const Result<T>& result) {
    accepts(call, result);
  }

  History extended(History tokens, uint32_t count) {
    while (count-- > 0) tokens.push_back(next_token(tokens, random_.between(0, 30) == 0));
    return tokens;
  }

  // Equal scores make each output the mean of the values that its token sees.
  bool step(SequenceId id, uint32_t layer, const History& tokens, uint32_t position) {
    const LayerConfig shape = cache_.layer(layer);
    const auto count = static_cast<uint32_t>(tokens.size() - position);
    const auto tensor = [&](std::vector<float>& values, uint32_t dim, float factor) {
      for (uint32_t i = position; i < tokens.size(); ++i)
        values.insert(values.end(), size_t{shape.kv_heads} * dim, factor * value_of(tokens[i], layer));
      return Tensor{DType::kF32, {count, shape.kv_heads, dim}, std::as_bytes(std::span(values))};
    };
    std::vector<float> q, k, v;
    const Row row{id, position, count, /*rewind=*/true};
    Step step{layer, {&row, 1}, tensor(q, shape.head_dim, 0), tensor(k, shape.head_dim, 1)};
    if (!shape.latent) step.v = tensor(v, shape.v_dim, 1);
    Result<Pending> pending = engine_.submit(handle_, step);
    if (!accepts("step", pending)) return false;

    const uint32_t last = tokens.size() - 1;
    const uint32_t seen = shape.chunk != 0 ? last % shape.chunk + 1 : std::min(shape.window - 1, last) + 1;
    float sum = 0;
    for (const uint64_t token : std::span(tokens).last(seen)) sum += value_of(token, layer);
    require(std::abs(floats_of(pending.value().wait().out).back() - sum / static_cast<float>(seen)) < 0.05,
            "a step sees its own tokens");
    return true;
  }

  // A rewind that one window refuses may have been accepted by the layers before, so its sequence is given up.
  void append(SequenceId id, uint32_t position) {
    const History before = held_.contains(id) ? held_[id] : History();
    const History tokens = extended({before.begin(), before.begin() + position}, random_.between(1, 40));
    for (uint32_t layer = 0; layer < cache_.layers; ++layer) {
      if (step(id, layer, tokens, position)) continue;
      if (layer == 0) return;
      require(position < before.size(), "a token that has room in its first layer has it in all");
      engine_.release(handle_, {&id, 1}).value();
      held_.erase(id);
      return;
    }
    held_[id] = tokens;
  }

  void fork(SequenceId id) {
    if (held_.empty()) return;
    const auto& [source, tokens] = *std::next(held_.begin(), random_.between(0, held_.size() - 1));
    const uint32_t length = tokens.size() - random_.between(0, std::min<uint32_t>(tokens.size(), 20));
    if (accepts("fork", engine_.fork(handle_, source, {&id, 1}, length)))
      held_[id] = {tokens.begin(), tokens.begin() + length};
  }

  void adopt(SequenceId id) {
    History tokens = extended({}, random_.between(0, 150));
    Result<uint32_t> found = engine_.adopt(handle_, id, keys_of(tokens));
    if (!accepts("seek", found) || found.value() == 0) return;
    ++counts["adopt"];
    tokens.resize(found.value());
    held_[id] = tokens;
    if (random_.between(0, 1) == 0) check(engine_, handle_, id);
  }

  // The tokens that move no longer match their hashes, so the sequence is checked and given up.
  void keep_path(SequenceId id) {
    History& tokens = held_[id];
    const uint32_t position = tokens.size() - std::min<size_t>(tokens.size(), 11);
    std::vector<uint32_t> path;
    for (uint32_t i = 0; position + i < tokens.size(); i += random_.between(1, 3)) path.push_back(i);
    const KeptPath kept{id, position, path};
    if (!accepts("keep_paths", engine_.keep_paths(handle_, {&kept, 1}))) return;
    for (size_t i = 0; i < path.size(); ++i) tokens[position + i] = tokens[position + path[i]];
    tokens.resize(position + path.size());
    check(engine_, handle_, id);
    engine_.release(handle_, {&id, 1}).value();
    held_.erase(id);
  }

  void check(Engine& engine, Handle handle, SequenceId id) {
    const SequenceInfo info = engine.list_sequences(handle, {&id, 1}).value().at(0);
    for (uint32_t layer = 0; layer < cache_.layers; ++layer) {
      const uint32_t first = info.firsts.empty() ? 0 : info.firsts[layer];
      require(info.lengths[layer] == held_[id].size(), "a sequence has its length");
      Result<Pending> read =
          engine.read_cache(handle, {.sequence = id, .layer = layer, .position = first, .to_end = true});
      if (!accepts("read", read)) return;
      const Outputs& outputs = read.value().wait();
      for (const auto& side : {outputs.k_rd, outputs.v_rd.has_value() ? outputs.v_rd : outputs.k_rd}) {
        const std::span<const float> values = floats_of(side);
        const size_t width = size_t{side->shape[1]} * side->shape[2];
        bool are_same = true;
        for (size_t i = 0; i < values.size(); ++i)
          are_same &= values[i] == value_of(held_[id][first + i / width], layer);
        require(are_same, "a sequence has its own tokens");
      }
    }
  }

  Engine& engine_;
  CacheConfig cache_;
  Handle handle_;
  reference::Random random_;
  std::map<SequenceId, History> held_;
};

TEST_CASE("No token is mixed up and no page lost under windows, prefixes, swaps and saves", "[storage]") {
  const std::vector<std::vector<LayerConfig>> models = {
      {{1, 64}, {1, 64}},
      {{1, 64, 0, 20}, {1, 64, 0, 20}, {1, 64}, {1, 64, 0, 20}},
      {{1, 8}, {3, 12, 4, 0, 24}, {1, 16, 8, 0, 0, true}, {1, 132, 0, 9}}};
  const size_t model = GENERATE(0, 1, 2);
  const uint64_t host_bytes = GENERATE(0, 1 << 20);
  CAPTURE(model, host_bytes);
  EngineConfig config = config_of({.page_size = kSmallPage, .pages = 60});
  config.cache.by_layer = models[model];
  config.cache.packed &= model < 2;
  config.cache.host_bytes = host_bytes >> (model == 0 ? 2 : 0);
  Engine engine(config);
  config.cache.pages = 1000;
  config.backend = BackendChoice::kCpu;
  Engine other(config);

  std::vector<std::future<std::map<std::string, uint32_t>>> clients;
  for (uint64_t seed = 1; seed <= 3; ++seed) {
    clients.push_back(std::async(std::launch::async, [&, seed] {
      Client client(engine, seed);
      for (uint32_t call = 1; call <= 600; ++call) call % 150 == 0 ? client.check_saved(other) : client.call();
      client.close();
      return client.counts;
    }));
  }
  std::map<std::string, uint32_t> counts;
  for (auto& client : clients) {
    for (const auto& [call, count] : client.get()) counts[call] += count;
  }
  for (const char* call : {"adopt", "fork", "keep_paths", "no-pages", host_bytes > 0 ? "swap_out" : "step"}) {
    CAPTURE(call);
    CHECK(counts[call] > 0);
  }

  const StorageStatistics storage = engine.statistics().storage;
  CHECK((host_bytes > 0 ? storage.spilled_pages : storage.dropped_pages) > 0);
  CHECK(storage.used_bytes + storage.host_used_bytes == 0);
  CHECK(engine.describe().free_pages == engine.describe().cache.pages);
  engine.drop_prefixes();
  engine.swap_out(engine.open("last").value().handle, {}).value();  // waits for the copies in flight
  CHECK(engine.statistics().storage.cached_bytes + engine.statistics().storage.host_cached_bytes == 0);
  CHECK(engine.statistics().table_entries == 0);
}

// A call that waits for a save or a restore lets go of the lock before it has announced its copies. The mover does not
// know yet which jobs still use their pages.
TEST_CASE("A copy between the tiers does not start before it is announced", "[storage]") {
  EngineConfig config = config_of({.pages = 4});
  config.cache.host_bytes = 1 << 20;
  EngineState state(config);
  PageStore& store = state.keeper.store();
  EngineState::Lock lock(state.mutex);
  store.hold_on_host(store.take(0));
  state.wake_mover();
  store.hold_on_host(store.take(0));
  state.moves_have_finished.wait(lock, [&] { return store.finished_moves() > 0; });
  CHECK(store.finished_moves() == 1);
  state.await_move(lock, 2);
  CHECK(store.finished_moves() == 2);
}

}  // namespace
}  // namespace attnd::testing
