// The engine's calls, for Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>

#include "attnd/client/python/native/module.h"
#include "attnd/runtime/engine.h"

namespace attnd::python {
namespace {

using namespace nb::literals;

using Array = nb::ndarray<nb::ro, nb::c_contig>;
using Input = std::optional<std::pair<int, Array>>;  // the dtype comes apart, as NumPy cannot export bf16
using Results = std::array<std::optional<nb::ndarray<nb::c_contig>>, 4>;
using Positions = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig>;
using Scales = std::optional<std::pair<float, float>>;
using Table = std::optional<std::pair<std::vector<PageId>, uint32_t>>;
using RowFields = std::tuple<SequenceId, uint32_t, uint32_t, bool, Table, std::optional<uint32_t>>;

// Makes the call without the GIL, and raises its refusal.
template <typename Call>
auto accept(Call call) {
  auto result = without_gil(call);
  if (result.ok()) return std::move(result).value();
  raise(from_errors("refusal")(name_of(result.refusal().reason), result.refusal().message));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const EngineError& error) {
    PyErr_SetString(from_errors("EngineError").ptr(), error.what());
  }
}

std::optional<Tensor> to_tensor(const Input& input) {
  if (!input) return std::nullopt;
  const auto& [dtype, array] = *input;
  Tensor tensor{.dtype = static_cast<DType>(dtype),
                .data = {static_cast<const std::byte*>(array.data()), array.nbytes()},
                .memory = array.device_type() == nb::device::cuda::value ? Memory::kDevice : Memory::kHost};
  for (size_t i = 0; i < 3; ++i) tensor.shape[i] = std::min<size_t>(array.shape(i), UINT32_MAX);
  return tensor;
}

std::optional<CacheScales> to_scales(const Scales& scales) {
  return scales ? std::optional(CacheScales{scales->first, scales->second}) : std::nullopt;
}

Destinations to_destinations(const Results& results) {
  const auto span = [](const auto& array) {
    return array ? std::span(static_cast<std::byte*>(array->data()), array->nbytes()) : std::span<std::byte>();
  };
  return {Memory::kDevice, span(results[0]), span(results[1]), span(results[2]), span(results[3])};
}

// A Pending that keeps its engine alive, and that several threads may wait on.
class Work {
 public:
  Work(std::shared_ptr<Engine> engine, Pending pending, std::optional<Positions> positions = std::nullopt)
      : engine_(std::move(engine)), positions_(std::move(positions)), pending_(std::move(pending)) {}

  uint32_t free_pages() const { return pending_.free_pages(); }

  bool wait_for(double seconds) {
    const auto wait = [&] {
      const std::unique_lock lock(mutex_, from_seconds(seconds));
      if (lock && !over_) over_ = pending_.wait_for(from_seconds(seconds));
      return over_.load();
    };
    return over_ || (seconds > 0 ? without_gil(wait) : wait());
  }

  // These two are for work that is over.
  std::optional<uint32_t> stray_row() { return pending_.wait().stray_row; }

  nb::list results() {
    const Outputs& outputs = pending_.wait();
    nb::list list;
    for (const auto* tensor : {&outputs.out, &outputs.k_rd, &outputs.v_rd, &outputs.lse}) {
      list.append(*tensor ? nb::object(nb::bytearray((*tensor)->data.data(), (*tensor)->data.size())) : nb::none());
    }
    return list;
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::optional<Positions> positions_;  // the one input on the host that is not copied
  Pending pending_;
  std::timed_mutex mutex_;
  std::atomic<bool> over_ = false;
};

// An engine with one name open.
class Session {
 public:
  explicit Session(const nb::kwargs& settings)
      : engine_(without_gil([config = config_of(settings)] { return std::make_shared<Engine>(config); })),
        handle_(engine_->open("python").value().handle) {}

  // `from` is an attnd._calls.Step, whose tensors come apart.
  std::unique_ptr<Work> submit(nb::handle from, const Input& q, const Input& k, const Input& v,
                               const std::optional<Results>& destinations, std::optional<uintptr_t> stream,
                               const std::optional<Positions>& late_positions) {
    const auto fields = nb::cast<std::vector<RowFields>>(from.attr("rows"));
    std::vector<Row> rows;
    rows.reserve(fields.size());
    for (const auto& [sequence, position, tokens, rewind, table, rope_position] : fields) {
      rows.push_back({sequence, position, tokens, rewind, std::nullopt, rope_position});
      if (table) rows.back().page_table = PageTable{table->second, table->first};
    }
    const auto sinks = nb::cast<std::vector<float>>(from.attr("sinks"));
    const auto rope = nb::cast<std::optional<std::tuple<std::vector<float>, bool, float>>>(from.attr("rope"));

    Step step{.layer = nb::cast<uint32_t>(from.attr("layer")),
              .rows = rows,
              .q = to_tensor(q),
              .k = to_tensor(k),
              .v = to_tensor(v),
              .options = {nb::cast<std::optional<float>>(from.attr("scale")), nb::cast<uint32_t>(from.attr("window")),
                          nb::cast<float>(from.attr("softcap")), sinks},
              .cache_scales = to_scales(nb::cast<Scales>(from.attr("cache_scales"))),
              .output_dtype = static_cast<DType>(nb::cast<int>(from.attr("output_dtype"))),
              .skip_read_back = nb::cast<bool>(from.attr("skip_read_back")),
              .return_lse = nb::cast<bool>(from.attr("return_lse"))};
    if (rope) step.options.rope = Rope{std::get<0>(*rope), std::get<1>(*rope), std::get<2>(*rope)};
    if (destinations) step.destinations = to_destinations(*destinations);
    if (stream) step.stream = std::bit_cast<CudaStream>(*stream);
    if (late_positions) step.late_positions = {{late_positions->data(), late_positions->size()}};
    return std::make_unique<Work>(engine_, accept([&] { return engine_->submit(handle_, step); }), late_positions);
  }

  std::unique_ptr<Work> read(SequenceId sequence, uint32_t layer, uint32_t position, uint32_t tokens,
                             const Scales& scales, int dtype) {
    const CacheRead read{sequence, layer, position, tokens, to_scales(scales), static_cast<DType>(dtype)};
    return std::make_unique<Work>(engine_, accept([&] { return engine_->read_cache(handle_, read); }));
  }

  void fork(SequenceId source, const std::vector<SequenceId>& targets, std::optional<uint32_t> length) {
    accept([&] { return engine_->fork(handle_, source, targets, length); });
  }

  uint32_t release(const std::vector<SequenceId>& sequences) {
    return accept([&] { return engine_->release(handle_, sequences); });
  }

  nb::list list_sequences() {
    nb::list list;
    for (const SequenceInfo& info : accept([&] { return engine_->list_sequences(handle_); })) {
      list.append(nb::make_tuple(info.id, info.lengths, info.pages));
    }
    return list;
  }

  nb::tuple describe() const {
    const auto [version, backend, device, cache, free_pages, limits, batch_invariant, blocks] = engine_->describe();
    return nb::make_tuple(version, backend, device,
                          nb::make_tuple(cache.layers, cache.kv_heads, cache.head_dim, name_of(cache.dtype),
                                         cache.page_size, cache.pages, cache.scheduler_pages, free_pages),
                          nb::make_tuple(limits.rows, limits.tokens, limits.q_heads, limits.context, limits.sequences,
                                         limits.message_bytes),
                          batch_invariant);
  }

 private:
  // A setting of None keeps its default.
  static EngineConfig config_of(const nb::kwargs& settings) {
    const auto set = [&]<typename T>(const char* name, T& to) {
      if (const nb::object value = settings[name]; !value.is_none()) to = nb::cast<T>(value);
    };
    EngineConfig config{.backend = static_cast<BackendChoice>(nb::cast<int>(settings["backend"])),
                        .cache = {.dtype = static_cast<DType>(nb::cast<int>(settings["dtype"]))},
                        .park_after = from_seconds(nb::cast<double>(settings["park_after"])),
                        .look_ahead = nb::cast<bool>(settings["look_ahead"])};
    set("layers", config.cache.layers);
    set("kv_heads", config.cache.kv_heads);
    set("head_dim", config.cache.head_dim);
    set("page_size", config.cache.page_size);
    set("pages", config.cache.pages);
    set("bytes", config.cache.bytes);
    set("scheduler_pages", config.cache.scheduler_pages);
    set("batch_invariant", config.batch_invariant);
    set("cpu_threads", config.cpu_threads);
    set("max_rows", config.limits.rows);
    set("max_tokens", config.limits.tokens);
    set("max_q_heads", config.limits.q_heads);
    set("max_context", config.limits.context);
    set("max_sequences", config.limits.sequences);
    set("max_table_entries", config.limits.table_entries);
    set("max_message_bytes", config.limits.message_bytes);
    return config;
  }

  std::shared_ptr<Engine> engine_;
  Handle handle_;
};

}  // namespace

void define_engine(nb::module_& module) {
  // The program's own output stays clean.
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("attnd", std::make_shared<spdlog::sinks::stderr_sink_mt>()));
  nb::register_exception_translator(translate);
  module.attr("__version__") = version();

  nb::class_<Work>(module, "Work")
      .def_prop_ro("free_pages", &Work::free_pages)
      .def("wait_for", &Work::wait_for)
      .def("results", &Work::results)
      .def("stray_row", &Work::stray_row);

  nb::class_<Session>(module, "Engine")
      .def(nb::init<const nb::kwargs&>())
      .def("submit", &Session::submit, "step"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(), "destinations"_a.none(),
           "stream"_a.none(), "late_positions"_a.none())
      .def("read", &Session::read, "sequence"_a, "layer"_a, "position"_a, "tokens"_a, "cache_scales"_a.none(),
           "output_dtype"_a)
      .def("fork", &Session::fork, "source"_a, "targets"_a, "length"_a.none())
      .def("release", &Session::release)
      .def("list_sequences", &Session::list_sequences)
      .def("describe", &Session::describe);
}

}  // namespace attnd::python
