#include "attnd/client/python/native/module.h"

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // an engine in a global is still there when the interpreter ends
  attnd::python::define_engine(module);
  attnd::python::define_lane(module);
}
