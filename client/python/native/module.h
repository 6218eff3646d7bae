// attnd._native, which only the package calls, with arguments that it has made plain. This is what its parts share.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <chrono>

namespace attnd::python {

namespace nb = nanobind;

void define_engine(nb::module_& module);
void define_lane(nb::module_& module);

[[noreturn]] inline void raise(const nb::object& error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

inline std::chrono::nanoseconds from_seconds(double seconds) {
  return std::chrono::ceil<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

inline nb::object from_errors(const char* name) { return nb::module_::import_("attnd._errors").attr(name); }

// Python ends a daemon thread that wants the GIL back during its exit by unwinding the stack, which from here would
// abort the process. So the thread sleeps instead, as it does from Python 3.14 on.
struct ReleasedGil {
  PyThreadState* thread = PyEval_SaveThread();

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread);
    } catch (...) {
      while (true) pause();
    }
  }
};

template <typename Call>
auto without_gil(Call call) {
  const ReleasedGil released;
  return call();
}

}  // namespace attnd::python
