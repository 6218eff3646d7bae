// attnd::ops::Attention, for PyTorch's tensors. It reads them through their Python attributes, so that one build serves
// every version of PyTorch.
#include <mutex>

#include "attnd/client/python/native/module.h"
#include "attnd/runtime/launch/attention.h"
#include "attnd/runtime/refuse.h"

namespace attnd::python {
namespace {

using namespace nb::literals;

void raise_if_refused(const Result<>& result) {
  if (!result.ok()) raise_refusal(name_of(result.refusal().reason), result.refusal().message);
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

// Reads tensors that must be on one device.
class TensorReader {
 public:
  explicit TensorReader(nb::object device) : device_(std::move(device)) {}

  template <size_t kRank>
  ops::View<kRank> view(const char* name, nb::handle tensor) const {
    ops::View<kRank> view = layout<kRank>(name, tensor);
    const nb::object dtype = tensor.attr(dtype_);
    const auto found = std::ranges::find_if(floats_, [&](const auto& each) { return each.first.is(dtype); });
    if (found == floats_.end()) refuse_dtype(name, dtype, "a float of 8, 16 or 32 bits that attnd knows");
    view.dtype = found->second;
    return view;
  }

  template <size_t kRank>
  std::optional<ops::View<kRank>> optional_view(const char* name, nb::handle tensor) const {
    return tensor.is_none() ? std::nullopt : std::optional(view<kRank>(name, tensor));
  }

  // Its last dimension must be dense.
  template <size_t kRank>
  ops::View<kRank> ints(const char* name, nb::handle tensor) const {
    return dense<kRank>(name, tensor, int32_);
  }

  std::span<const float> floats(const char* name, nb::handle tensor) const {
    const bool is_number = is_tensor(tensor) && nb::len(nb::object(tensor.attr(shape_))) == 0;
    const ops::View<1> view =
        dense<1>(name, is_number ? tensor.attr("view")(1) : nb::borrow(tensor), floats_.back().first);
    if (view.shape[0] == 0) raise_if_refused(malformed("{} is empty", name));
    return {static_cast<const float*>(view.data), static_cast<size_t>(view.shape[0])};
  }

  ops::PackedCache packed(const char* name, nb::handle tensor, int64_t page_bytes) const {
    const ops::View<2> view = dense<2>(name, tensor, uint8_);
    if (view.shape[1] != page_bytes)
      raise_if_refused(malformed("{} has pages of {} bytes, but they must have {}", name, view.shape[1], page_bytes));
    return {view.data, view.shape[0], view.shape[0] > 1 ? view.strides[0] : page_bytes};
  }

  bool is_tensor(nb::handle object) const { return nb::isinstance(object, tensor_); }

 private:
  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  static void refuse_dtype(const char* name, nb::handle dtype, const std::string& wanted) {
    raise_if_refused(malformed("{}.dtype is {}, but must be {}", name, text_of(dtype), wanted));
  }

  template <size_t kRank>
  ops::View<kRank> dense(const char* name, nb::handle tensor, nb::handle dtype) const {
    const ops::View<kRank> view = layout<kRank>(name, tensor);
    if (const nb::object found = tensor.attr(dtype_); !found.is(dtype)) refuse_dtype(name, found, text_of(dtype));
    if (view.shape.back() > 1 && view.strides.back() != 1) {
      raise_if_refused(malformed("{}'s last stride is {}, but must be 1", name, view.strides.back()));
    }
    return view;
  }

  // With no dtype.
  template <size_t kRank>
  ops::View<kRank> layout(const char* name, nb::handle tensor) const {
    if (!is_tensor(tensor)) {
      raise_if_refused(malformed("{} is a {}, but must be a PyTorch tensor", name, nb::inst_name(tensor).c_str()));
    }
    if (const nb::object device = tensor.attr(device_name_); !device.equal(device_)) {
      raise_if_refused(malformed("{} is on {}, but must be on {}", name, text_of(device), text_of(device_)));
    }
    const auto shape = nb::cast<nb::tuple>(tensor.attr(shape_));
    if (shape.size() != kRank) {
      raise_if_refused(malformed("{}.shape is {}, but must have {} dimensions", name, text_of(nb::list(shape)), kRank));
    }
    const auto strides = nb::cast<nb::tuple>(tensor.attr(stride_)());
    ops::View<kRank> view{.data = std::bit_cast<void*>(nb::cast<uintptr_t>(tensor.attr(data_ptr_)()))};
    for (size_t i = 0; i < kRank; ++i) {
      view.shape[i] = nb::cast<int64_t>(shape[i]);
      view.strides[i] = nb::cast<int64_t>(strides[i]);
    }
    return view;
  }

  nb::object device_;
  nb::object torch_ = nb::module_::import_("torch");
  nb::object tensor_ = torch_.attr("Tensor");
  nb::object int32_ = torch_.attr("int32");
  nb::object uint8_ = torch_.attr("uint8");
  std::array<std::pair<nb::object, DType>, 4> floats_ = {{{torch_.attr("bfloat16"), DType::kBF16},
                                                          {torch_.attr("float16"), DType::kF16},
                                                          {torch_.attr("float8_e4m3fn"), DType::kFP8},
                                                          {torch_.attr("float32"), DType::kF32}}};
  // An interned name is found in the type's cache.
  nb::object data_ptr_ = interned("data_ptr");
  nb::object device_name_ = interned("device");
  nb::object dtype_ = interned("dtype");
  nb::object shape_ = interned("shape");
  nb::object stride_ = interned("stride");
};

class TorchAttention {
 public:
  TorchAttention(nb::object device, const ops::Config& config) try
      : tensors_(std::move(device)), attention_(without_gil([&] { return ops::Attention(config); })) {
  } catch (const std::invalid_argument& error) {
    raise_refusal("malformed", error.what());
  }

  void plan(nb::handle page_table, nb::handle lengths, nb::handle starts, nb::handle parents, uintptr_t stream) {
    const ops::View<2> table = tensors_.ints<2>("page_table", page_table);
    const int64_t rows = table.shape[0];
    const ops::Tables tables{static_cast<const int32_t*>(table.data),
                             rows,
                             table.shape[1],
                             table.strides[0],
                             exactly("lengths", lengths, rows),
                             starts.is_none() ? nullptr : exactly("starts", starts, rows + 1),
                             parents.is_none() ? std::nullopt : std::optional(all_of("parents", parents))};
    const uint64_t plans = attention_.plans();
    const Result<> result = call([&] { return attention_.plan(tables, std::bit_cast<CudaStream>(stream)); });
    // A row with a bad length or bad parents leaves the others planned.
    if (attention_.plans() != plans) table_ = nb::borrow(page_table);
    raise_if_refused(result);
  }

  void run(nb::handle q, nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache, nb::handle out,
           nb::handle lse, std::optional<float> scale, float softcap, nb::handle sinks, nb::handle k_scale,
           nb::handle v_scale, uintptr_t stream) {
    ops::Layer layer{.q = tensors_.view<3>("q", q),
                     .k = tensors_.optional_view<3>("k", k),
                     .v = tensors_.optional_view<3>("v", v),
                     .out = tensors_.view<3>("out", out),
                     .lse = tensors_.optional_view<2>("lse", lse),
                     .scale = scale,
                     .softcap = softcap};
    if (attention_.config().latent) {
      if (!v_cache.is_none())
        raise_if_refused(malformed("v_cache is given, but a latent layer's values are part of its keys"));
      layer.k_cache = tensors_.view<4>("k_cache", k_cache);
    } else if (v_cache.is_none()) {
      layer.packed = tensors_.packed("cache", k_cache, packed_page_bytes());
    } else {
      layer.k_cache = tensors_.view<4>("k_cache", k_cache);
      layer.v_cache = tensors_.view<4>("v_cache", v_cache);
    }
    if (!sinks.is_none()) layer.sinks = tensors_.floats("sinks", sinks);
    if (!k_scale.is_none()) layer.cache_scales = {scale_of(k_scale), scale_of(v_scale)};
    raise_if_refused(call([&] { return attention_.run(layer, std::bit_cast<CudaStream>(stream)); }));
  }

  uint32_t packed_page_bytes() const {
    Result<uint32_t> result = attention_.packed_page_bytes();
    if (!result.ok()) raise_if_refused(result.refusal());
    return result.value();
  }

  void check(uintptr_t stream) {
    raise_if_refused(without_gil([&] {
      const std::scoped_lock lock(mutex_);
      return attention_.check(std::bit_cast<CudaStream>(stream));
    }));
  }

 private:
  // A launch is over too soon to give up the GIL for. On the CPU, the lock stands in for a stream's order.
  template <typename Call>
  Result<> call(Call call) {
    if (attention_.config().gpu) return call();
    return without_gil([&] {
      const std::scoped_lock lock(mutex_);
      return call();
    });
  }

  std::span<const int32_t> all_of(const char* name, nb::handle tensor) const {
    const ops::View<1> view = tensors_.ints<1>(name, tensor);
    return {static_cast<const int32_t*>(view.data), static_cast<size_t>(view.shape[0])};
  }

  const int32_t* exactly(const char* name, nb::handle tensor, int64_t count) const {
    const std::span<const int32_t> values = all_of(name, tensor);
    if (std::ssize(values) != count)
      raise_if_refused(malformed("{} has {} values, but must have {}", name, values.size(), count));
    return values.data();
  }

  ops::Scale scale_of(nb::handle scale) const {
    if (tensors_.is_tensor(scale)) return {.on_device = tensors_.floats("one of cache_scales", scale)};
    return {.value = nb::cast<float>(scale)};
  }

  TensorReader tensors_;
  ops::Attention attention_;
  std::mutex mutex_;
  nb::object table_;  // the plan reads it where it lies
};

}  // namespace

void define_ops(nb::module_& module) {
  using Size = uint32_t;
  nb::class_<TorchAttention>(module, "Attention")
      .def(
          "__init__",
          [](TorchAttention* self, nb::object device, std::optional<int> gpu, Size q_heads, Size kv_heads,
             Size head_dim, Size page_size, Size max_rows, Size max_tokens, Size window, bool batch_invariant,
             Size v_dim, Size chunk, bool latent) {
            new (self) TorchAttention(std::move(device), {q_heads, kv_heads, head_dim, page_size, gpu, max_rows,
                                                          max_tokens, window, batch_invariant, v_dim, chunk, latent});
          },
          "device"_a, "gpu"_a.none(), "q_heads"_a, "kv_heads"_a, "head_dim"_a, "page_size"_a, "max_rows"_a,
          "max_tokens"_a, "window"_a, "batch_invariant"_a, "v_dim"_a, "chunk"_a, "latent"_a)
      .def("plan", &TorchAttention::plan, "page_table"_a.none(), "lengths"_a.none(), "starts"_a.none(),
           "parents"_a.none(), "stream"_a)
      .def("run", &TorchAttention::run, "q"_a.none(), "k"_a.none(), "v"_a.none(), "k_cache"_a.none(),
           "v_cache"_a.none(), "out"_a, "lse"_a.none(), "scale"_a.none(), "softcap"_a, "sinks"_a.none(),
           "k_scale"_a.none(), "v_scale"_a.none(), "stream"_a)
      .def("packed_page_bytes", &TorchAttention::packed_page_bytes)
      .def("check", &TorchAttention::check);
}

}  // namespace attnd::python
