// The runtime library, in the benchmark's own process.
#pragma once

#include <memory>

#include "attnd/bench/kernel/timing.h"
#include "attnd/runtime/engine.h"

namespace attnd::bench {

// An engine that holds a workload's histories.
class InProcess {
 public:
  InProcess(const Workload& workload, BackendChoice backend, bool keeps_timeline = false);

  Engine& engine() { return engine_; }

  // Device tensors are written once. Mapped ones are rewritten for each step, and so allow only a depth of 1.
  std::unique_ptr<Route> route(Memory memory, uint32_t depth);

 private:
  const Workload& workload_;
  Engine engine_;
  Handle handle_;
};

}  // namespace attnd::bench
