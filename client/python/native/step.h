// The package's own tuples, as the engine's arguments. Both kinds of cache start from these.
#pragma once

#include "attnd/client/python/native/module.h"
#include "attnd/runtime/step.h"

namespace attnd::python {

// A dense NumPy array's bytes, or a PyTorch tensor's.
std::span<std::byte> bytes_in(nb::handle tensor);

// From an attnd._calls.Step, whose tensors it points into.
class ParsedStep {
 public:
  explicit ParsedStep(nb::handle from);
  ParsedStep(const ParsedStep&) = delete;
  ParsedStep& operator=(const ParsedStep&) = delete;

  Step step;

 private:
  std::vector<Row> rows_;
  std::vector<std::vector<PageId>> tables_;
  std::vector<std::vector<int32_t>> parents_;
  std::vector<float> sinks_;
  std::vector<float> inv_freq_;
};

// From an attnd._calls.Read.
CacheRead parse_read(nb::handle from);

}  // namespace attnd::python
