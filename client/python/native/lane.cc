// The client's end of a lane, for Python, which has neither atomics nor a spin that lets other threads run.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <system_error>
#include <vector>

#include "attnd/client/lane/link.h"
#include "attnd/client/python/native/module.h"

namespace attnd::python {
namespace {

using lane::Link;

template <typename Call>
auto on_lane(Call call) {
  try {
    return without_gil(call);
  } catch (const lane::AllTaken& error) {
    raise(from_errors("NoSlots")(error.what()));
  } catch (const std::system_error& error) {
    raise(from_errors("Lost")(error.what()));
  }
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void open(Link* link, const std::string& path, double timeout) {
  on_lane([&] { return new (link) Link(path, from_seconds(timeout)); });
}

bool send(Link& link, const nb::bytes& message, const nb::list& inputs, uint64_t result_bytes) {
  std::vector<std::string_view> views;
  for (const nb::handle input : inputs) views.push_back(view_of(nb::cast<nb::bytes>(input)));
  return link.send(view_of(message), views, result_bytes);
}

nb::object receive(Link& link, double seconds) {
  const std::optional<Link::Reply> reply = on_lane([&] { return link.receive(from_seconds(seconds)); });
  if (!reply) return nb::none();
  return nb::make_tuple(static_cast<uint32_t>(reply->outcome), reply->reason,
                        nb::bytes(reply->note.data(), reply->note.size()),
                        nb::bytearray(reply->results.data(), reply->results.size()));
}

}  // namespace

void define_lane(nb::module_& module) {
  nb::class_<Link>(module, "Lane")
      .def("__init__", open)
      .def_prop_ro("space_bytes", &Link::space_bytes)
      .def_prop_ro("in_flight", &Link::in_flight)
      .def("send", send)
      .def("receive", receive)
      .def("resume", &Link::resume);
}

}  // namespace attnd::python
