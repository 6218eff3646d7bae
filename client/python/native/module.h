// attnd._native, which only the package calls, with arguments that it has made plain. This is what its parts share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <chrono>

#include "attnd/client/waiting.h"

namespace attnd::python {

namespace nb = nanobind;

using Ids = std::vector<uint64_t>;

void define_engine(nb::module_& module);
void define_ops(nb::module_& module);
void define_session(nb::module_& module);

// Raises the `Refused` of that reason.
[[noreturn]] void raise_refusal(const char* reason, const std::string& message);

// None, like any time past a century, is for ever.
inline std::chrono::nanoseconds from_seconds(std::optional<double> seconds) {
  constexpr double kCentury = 100 * 365 * 86400.0;
  const std::chrono::duration<double> limit(std::clamp(seconds.value_or(kCentury), 0.0, kCentury));
  return std::chrono::ceil<std::chrono::nanoseconds>(limit);
}

// Lets go of the GIL while it lives. Meanwhile Python's signal handlers run between the slices of any wait, and what
// they raise ends it.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take_gil(); }

 private:
  // Python ends a daemon thread that wants the GIL back during its exit by unwinding the stack, which from here would
  // abort the process. So the thread sleeps instead, as it does from Python 3.14 on.
  void take_gil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) pause();
    }
  }

  void run_handlers() {
    take_gil();
    const std::exception_ptr raised = PyErr_CheckSignals() == 0 ? nullptr : std::make_exception_ptr(nb::python_error());
    thread_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

  PyThreadState* thread_ = PyEval_SaveThread();
  client::Interruptible interruptible_{[this] { run_handlers(); }};
};

template <typename Call>
decltype(auto) without_gil(Call call) {
  const WithoutGil released;
  return call();
}

}  // namespace attnd::python
