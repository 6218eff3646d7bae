#include "attnd/client/python/native/step.h"

namespace attnd::python {
namespace {

// Takes a named tuple's fields in order, which costs less than by name.
class Fields {
 public:
  explicit Fields(nb::handle tuple) : tuple_(nb::cast<nb::tuple>(tuple)) {}

  nb::handle next() { return tuple_[next_++]; }

  template <typename T>
  T next() {
    return nb::cast<T>(next());
  }

  DType next_dtype() { return static_cast<DType>(next<int>()); }

  std::optional<CacheScales> next_scales() {
    const auto scales = next<std::optional<std::pair<float, float>>>();
    return scales ? std::optional(CacheScales{scales->first, scales->second}) : std::nullopt;
  }

 private:
  nb::tuple tuple_;
  size_t next_ = 0;
};

std::optional<Tensor> parse_tensor(nb::handle dense) {
  if (dense.is_none()) return std::nullopt;
  Fields fields(dense);
  Tensor tensor{.dtype = fields.next_dtype()};
  Fields shape(fields.next());
  for (uint32_t& size : tensor.shape) size = std::min<uint64_t>(shape.next<uint64_t>(), UINT32_MAX);
  if (const nb::handle data = fields.next(); !data.is_none()) {
    tensor.data = bytes_in(data);
    tensor.memory =
        PyObject_CheckBuffer(data.ptr()) != 0 || nb::cast<bool>(data.attr("is_cpu")) ? Memory::kHost : Memory::kDevice;
  }
  return tensor;
}

}  // namespace

std::span<std::byte> bytes_in(nb::handle tensor) {
  if (PyObject_CheckBuffer(tensor.ptr()) == 0) {
    const auto address = nb::cast<uintptr_t>(tensor.attr("data_ptr")());
    const auto bytes = nb::cast<size_t>(tensor.attr("nbytes"));
    if (address == 0 && bytes > 0) raise_refusal("malformed", "a tensor has no memory of its own, but must have");
    return {std::bit_cast<std::byte*>(address), bytes};
  }
  Py_buffer view;
  if (PyObject_GetBuffer(tensor.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::span bytes(static_cast<std::byte*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return bytes;
}

ParsedStep::ParsedStep(nb::handle from) {
  Fields fields(from);
  const auto rows = fields.next<nb::list>();
  rows_.reserve(rows.size());
  for (const nb::handle each : rows) {
    Fields row(each);
    const auto sequence = row.next<SequenceId>();
    const auto position = row.next<std::optional<uint32_t>>();
    Row& to = rows_.emplace_back(Row{sequence, position.value_or(0), row.next<uint32_t>(), row.next<bool>()});
    if (const nb::handle table = row.next(); !table.is_none()) {
      Fields parts(table);
      const std::vector<PageId>& pages = tables_.emplace_back(parts.next<std::vector<PageId>>());
      to.page_table = PageTable{parts.next<uint32_t>(), pages};
    }
    to.rope_position = row.next<std::optional<uint32_t>>();
    if (const nb::handle parents = row.next(); !parents.is_none())
      to.parents = parents_.emplace_back(nb::cast<std::vector<int32_t>>(parents));
    to.at_end = !position && to.tokens > 0;
  }
  step.rows = rows_;
  step.q = parse_tensor(fields.next());
  step.k = parse_tensor(fields.next());
  step.v = parse_tensor(fields.next());
  fields.next();  // the device
  step.output_dtype = fields.next_dtype();
  step.layer = fields.next<uint32_t>();
  step.options.scale = fields.next<std::optional<float>>();
  step.options.window = fields.next<uint32_t>();
  step.options.softcap = fields.next<float>();
  step.options.sinks = sinks_ = fields.next<std::vector<float>>();
  if (const nb::handle rope = fields.next(); !rope.is_none()) {
    Fields parts(rope);
    inv_freq_ = parts.next<std::vector<float>>();
    step.options.rope = Rope{inv_freq_, parts.next<bool>(), parts.next<float>()};
  }
  step.cache_scales = fields.next_scales();
  step.skip_read_back = fields.next<bool>();
  step.return_lse = fields.next<bool>();
}

CacheRead parse_read(nb::handle from) {
  Fields fields(from);
  CacheRead read{fields.next<SequenceId>(), fields.next<uint32_t>(), fields.next<uint32_t>()};
  const auto tokens = fields.next<std::optional<uint32_t>>();
  read.tokens = tokens.value_or(0);
  read.to_end = !tokens;
  read.cache_scales = fields.next_scales();
  read.output_dtype = fields.next_dtype();
  return read;
}

}  // namespace attnd::python
