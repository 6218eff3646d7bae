#include "attnd/client/python/native/module.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "attnd/client/errors.h"
#include "attnd/proto/channel/after_fork.h"
#include "attnd/runtime/engine.h"

namespace attnd::python {
namespace {

// The cause may quote a file's name, which need not be UTF-8.
void set_error(const char* maker, std::string_view message, const auto&... more) {
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  const nb::object error = nb::module_::import_("attnd._errors").attr(maker)(text, more...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const EngineError& error) {
    set_error("EngineError", error.what());
  } catch (const std::system_error& error) {
    const nb::object text = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), text).ptr());
  } catch (const client::Refused& refused) {
    const std::string text = refused.what();
    const size_t colon = text.find(": ");
    set_error("refusal", text.substr(colon + 2), text.substr(0, colon), refused.address());
  } catch (const client::OutcomeUnknown& lost) {
    set_error("unreachable", lost.what(), lost.address());
  }
}

}  // namespace

void raise_refusal(const char* reason, const std::string& message) {
  set_error("refusal", message, reason);
  throw nb::python_error();
}

}  // namespace attnd::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // an engine in a global is still there when the interpreter ends
  // The program's own output stays clean.
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("attnd", std::make_shared<spdlog::sinks::stderr_sink_mt>()));
  attnd::channel::restart_grpc_after_fork();
  nanobind::register_exception_translator(attnd::python::translate);
  module.attr("__version__") = attnd::version();
  attnd::python::define_engine(module);
  attnd::python::define_ops(module);
  attnd::python::define_session(module);
}
