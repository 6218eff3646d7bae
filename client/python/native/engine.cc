// The engine's calls, for Python. The GIL guards the members of these classes.
#include "attnd/runtime/engine.h"

#include <deque>

#include "attnd/client/python/native/step.h"
#include "attnd/common/file.h"

namespace attnd::python {
namespace {

using namespace nb::literals;

// A setting of None keeps its default.
EngineConfig config_of(const nb::kwargs& settings) {
  const auto set = [&]<typename T>(const char* name, T& to) {
    if (const nb::object value = settings[name]; !value.is_none()) to = nb::cast<T>(value);
  };
  EngineConfig config{.backend = static_cast<BackendChoice>(nb::cast<int>(settings["backend"])),
                      .cache = {.dtype = static_cast<DType>(nb::cast<int>(settings["dtype"]))},
                      .park_after = from_seconds(nb::cast<double>(settings["park_after"])),
                      .look_ahead = nb::cast<bool>(settings["look_ahead"])};
  set("gpu", config.gpu);
  set("layers", config.cache.layers);
  set("kv_heads", config.cache.kv_heads);
  set("head_dim", config.cache.head_dim);
  set("page_size", config.cache.page_size);
  set("pages", config.cache.pages);
  set("bytes", config.cache.bytes);
  set("host_bytes", config.cache.host_bytes);
  set("scheduler_pages", config.cache.scheduler_pages);
  set("pack", config.cache.packed);
  set("batch_invariant", config.batch_invariant);
  set("cpu_threads", config.cpu_threads);
  set("max_rows", config.limits.rows);
  set("max_tokens", config.limits.tokens);
  set("max_q_heads", config.limits.q_heads);
  set("max_context", config.limits.context);
  set("max_sequences", config.limits.sequences);
  set("max_table_entries", config.limits.table_entries);
  set("max_message_bytes", config.limits.message_bytes);
  for (const nb::handle layer : nb::cast<nb::list>(settings["by_layer"])) {
    const auto [kv_heads, head_dim, v_dim, window, chunk, latent] =
        nb::cast<std::tuple<uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, bool>>(layer);
    config.cache.by_layer.push_back({kv_heads, head_dim, v_dim, window, chunk, latent});
  }
  return config;
}

// Makes the call without the GIL, and raises its refusal.
template <typename Call>
auto accept(Call call) {
  auto result = without_gil(call);
  if (result.ok()) return std::move(result).value();
  raise_refusal(name_of(result.refusal().reason), result.refusal().message);
}

std::span<const PageKey> keys_in(const nb::bytes& keys) {
  return {static_cast<const PageKey*>(keys.data()), keys.size() / sizeof(PageKey)};
}

nb::tuple to_tuple(const Contents& contents) {
  return nb::make_tuple(contents.names, contents.sequences, contents.published_pages, contents.bytes);
}

// A step or a read, which several threads may wait for. Once over, it lets go of the engine.
class Work {
 public:
  Work(std::shared_ptr<Engine> engine, Pending pending, nb::object input)
      : engine_(std::move(engine)), input_(std::move(input)), pending_(std::move(pending)) {}

  uint32_t free_pages() const { return free_pages_; }
  // For work that is over.
  std::optional<uint32_t> stray_row() const { return stray_row_; }

  bool wait(std::optional<double> seconds) {
    const std::shared_ptr<Engine> engine = engine_;
    if (!engine) return true;
    const uint64_t number = pending_->number();
    const auto wait_until = [&](client::Clock::time_point end) {
      engine->wait_for(number, end - client::Clock::now());
      return engine->finished() >= number;
    };
    const auto wait = [&] {
      return client::Interruptible::wait(client::time_after(from_seconds(seconds)), wait_until);
    };
    if (!(seconds == 0 ? pending_->wait_for({}) : without_gil(wait))) return false;
    if (engine_) take_results();
    return true;
  }

  nb::object result() {
    wait(std::nullopt);
    return results_;
  }

 private:
  void take_results() {
    const Outputs& outputs = pending_->wait();
    const auto copy = [](const std::optional<Tensor>& tensor) -> nb::object {
      if (!tensor || tensor->memory != Memory::kHost) return nb::none();
      return nb::bytearray(tensor->data.data(), tensor->data.size());
    };
    stray_row_ = outputs.stray_row;
    const nb::object parts[] = {copy(outputs.out), copy(outputs.k_rd), copy(outputs.v_rd), copy(outputs.lse)};
    results_ = nb::make_tuple(parts[0], parts[1], parts[2], parts[3], free_pages_);  // a collection may run any code
    pending_.reset();
    engine_.reset();
  }

  std::shared_ptr<Engine> engine_;
  nb::object input_;  // late positions are the one input on the host that is not copied
  std::optional<Pending> pending_;
  uint32_t free_pages_ = pending_->free_pages();
  std::optional<uint32_t> stray_row_;
  nb::object results_;
};

// An engine with one name open.
class EngineCache {
 public:
  explicit EngineCache(const nb::kwargs& settings)
      : engine_(without_gil([config = config_of(settings)] { return std::make_shared<Engine>(config); })),
        handle_(engine_->open("python").value().handle) {}

  nb::object step(nb::handle from) {
    return from.attr("outputs")(submit(from, std::nullopt, std::nullopt, nb::none())->result());
  }

  std::shared_ptr<Work> submit(nb::handle from, const std::optional<nb::list>& destinations,
                               std::optional<uintptr_t> stream, nb::object late_positions) {
    ParsedStep parsed(from);
    Step& step = parsed.step;
    if (destinations) {
      const auto to = [&](size_t i) {
        return (*destinations)[i].is_none() ? std::span<std::byte>() : bytes_in((*destinations)[i]);
      };
      step.destinations = {Memory::kDevice, to(0), to(1), to(2), to(3)};
    }
    if (stream) step.stream = std::bit_cast<CudaStream>(*stream);
    if (!late_positions.is_none()) {
      const std::span<std::byte> bytes = bytes_in(late_positions);
      step.late_positions = {{reinterpret_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)}};
    }
    return start([&](Engine& engine) { return engine.submit(handle_, step); }, std::move(late_positions));
  }

  nb::tuple read(nb::handle from) {
    const CacheRead read = parse_read(from);
    const nb::object results =
        start([&](Engine& engine) { return engine.read_cache(handle_, read); }, nb::none())->result();
    return nb::make_tuple(results[1], results[2]);
  }

  void reserve(nb::handle from) {
    const auto parsed = from.is_none() ? nullptr : std::make_unique<ParsedStep>(from);
    call([&](Engine& engine) { return engine.reserve(handle_, parsed ? std::optional(parsed->step) : std::nullopt); });
  }

  void fork(SequenceId source, const Ids& targets, std::optional<uint32_t> length) {
    call([&](Engine& engine) { return engine.fork(handle_, source, targets, length); });
    if (PyErr_CheckSignals() == 0) return;
    const nb::python_error interruption;
    discard(targets);
    throw nb::python_error(interruption);
  }

  uint32_t truncate(uint32_t layer, const Ids& sequences, const std::vector<uint32_t>& lengths) {
    return call([&](Engine& engine) { return engine.truncate(handle_, {layer, sequences, lengths}); });
  }

  uint32_t release(const Ids& sequences) {
    return call([&](Engine& engine) { return engine.release(handle_, sequences); });
  }

  uint32_t keep_paths(const std::vector<std::tuple<SequenceId, uint32_t, std::vector<uint32_t>>>& from) {
    std::vector<KeptPath> paths;
    paths.reserve(from.size());
    for (const auto& [sequence, position, tokens] : from) paths.push_back({sequence, position, tokens});
    return call([&](Engine& engine) { return engine.keep_paths(handle_, paths); });
  }

  uint32_t publish(SequenceId sequence, const nb::bytes& keys) {
    return call([&, all = keys_in(keys)](Engine& engine) { return engine.publish(handle_, sequence, all); });
  }

  uint32_t adopt(SequenceId sequence, const nb::bytes& keys) {
    return call([&, all = keys_in(keys)](Engine& engine) { return engine.adopt(handle_, sequence, all); });
  }

  uint32_t swap_out(const Ids& sequences) {
    return call([&](Engine& engine) { return engine.swap_out(handle_, sequences); });
  }

  uint64_t drop_prefixes() {
    return call([&](Engine& engine) { return Result(engine.drop_prefixes()); });
  }

  nb::tuple save(const nb::bytes& path) {
    return to_tuple(call([&, to = std::string(path.c_str())](Engine& engine) {
      ReplacingFile file(to);
      Result<Contents> saved =
          engine.save([&](auto bytes) { client::Interruptible::check(), file.write(bytes); }, handle_);
      if (saved.ok()) file.commit();
      return saved;
    }));
  }

  nb::tuple restore(const nb::bytes& path) {
    return to_tuple(call([&, from = std::string(path.c_str())](Engine& engine) {
      const OpenFile file(from, O_RDONLY);
      client::Clock::time_point next_check;  // most reads are too small to take the GIL for
      const auto source = [&](std::span<std::byte> bytes) {
        if (const auto now = client::Clock::now(); now >= next_check) {
          client::Interruptible::check();
          next_check = client::time_after(client::kSlice);
        }
        return file.read(bytes);
      };
      return engine.restore(source, handle_, client::Interruptible::check);
    }));
  }

  void discard(const Ids& sequences) try {
    if (engine_) release(sequences);
  } catch (const EngineError&) {  // NOLINT(bugprone-empty-catch): the engine has failed, or is the parent's
  }

  nb::list list_sequences() {
    nb::list list;
    for (const SequenceInfo& info : call([&](Engine& engine) { return engine.list_sequences(handle_); })) {
      list.append(nb::make_tuple(info.id, info.lengths, info.pages, info.firsts, info.swapped));
    }
    return list;
  }

  nb::tuple describe() const {
    const auto [version, backend, device, cache, free_pages, limits, batch_invariant, blocks, groups] =
        open()->describe();
    nb::list of_groups;
    for (const auto& [shape, layers, page_bytes, used, free] : groups) {
      const auto [kv_heads, head_dim, v_dim, window, chunk, latent] = shape;
      of_groups.append(nb::make_tuple(nb::make_tuple(kv_heads, head_dim, v_dim, window, chunk, latent), layers,
                                      page_bytes, used, free));
    }
    return nb::make_tuple(version, backend, device,
                          nb::make_tuple(cache.layers, cache.kv_heads, cache.head_dim, name_of(cache.dtype),
                                         cache.page_size, cache.pages, cache.scheduler_pages, free_pages),
                          nb::make_tuple(limits.rows, limits.tokens, limits.q_heads, limits.context, limits.sequences,
                                         limits.message_bytes),
                          batch_invariant, of_groups, cache.host_bytes);
  }

  // Any call of the engine's is refused in a forked child.
  void check_usable() const { open()->finished(); }

  void close(bool /*in_haste*/) {
    if (engine_) check_usable();
    engine_.reset();
    finish_running(std::nullopt);
  }

 private:
  std::shared_ptr<Engine> open() const {
    if (!engine_) raise_refusal("stale-handle", "the cache is closed");
    return engine_;
  }

  template <typename Call>
  auto call(Call call) const -> std::remove_reference_t<decltype(call(std::declval<Engine&>()).value())> {
    return accept([&, engine = open()] { return call(*engine); });
  }

  void finish_running(std::optional<double> seconds) {
    while (!running_.empty()) {
      const std::shared_ptr<Work> oldest = running_.front();
      if (!oldest->wait(seconds)) return;
      if (!running_.empty() && running_.front() == oldest) running_.pop_front();  // unless another thread has
    }
  }

  template <typename Begin>
  std::shared_ptr<Work> start(Begin begin, nb::object input) {
    finish_running(0);
    const std::shared_ptr<Engine> engine = open();
    Pending pending = accept([&] { return begin(*engine); });
    return running_.emplace_back(std::make_shared<Work>(engine, std::move(pending), std::move(input)));
  }

  std::shared_ptr<Engine> engine_;
  Handle handle_;
  std::deque<std::shared_ptr<Work>> running_;  // not known to be over: dropping one would wait for it
};

}  // namespace

void define_engine(nb::module_& module) {
  nb::class_<Work>(module, "Work")
      .def_prop_ro("free_pages", &Work::free_pages)
      .def_prop_ro("stray_row", &Work::stray_row)
      .def("wait", &Work::wait, "seconds"_a.none())
      .def("result", &Work::result);

  nb::class_<EngineCache>(module, "Engine")
      .def(nb::init<const nb::kwargs&>())
      .def("check_usable", &EngineCache::check_usable)
      .def("step", &EngineCache::step)
      .def("submit", &EngineCache::submit, "step"_a, "destinations"_a = nb::none(), "stream"_a = nb::none(),
           "late_positions"_a = nb::none())
      .def("read", &EngineCache::read)
      .def("reserve", &EngineCache::reserve, "step"_a.none())
      .def("fork", &EngineCache::fork, "source"_a, "targets"_a, "length"_a.none())
      .def("truncate", &EngineCache::truncate)
      .def("release", &EngineCache::release)
      .def("keep_paths", &EngineCache::keep_paths)
      .def("publish", &EngineCache::publish)
      .def("adopt", &EngineCache::adopt)
      .def("swap_out", &EngineCache::swap_out)
      .def("drop_prefixes", &EngineCache::drop_prefixes)
      .def("save", &EngineCache::save)
      .def("restore", &EngineCache::restore)
      .def("discard", &EngineCache::discard)
      .def("list_sequences", &EngineCache::list_sequences)
      .def("describe", &EngineCache::describe)
      .def("close", &EngineCache::close);
}

}  // namespace attnd::python
