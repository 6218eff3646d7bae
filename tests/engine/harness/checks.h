// Compares the engine's results with the reference. Each check returns a report of the faults, empty if there are none.
#pragma once

#include <string>

#include "attnd/tests/engine/harness/call.h"
#include "attnd/tests/engine/harness/model.h"

namespace attnd::testing {

// Applies the step to the model. Read-back must be exact, and each token's `out` within reference::kTolerance.
// In a row that would take the reference long, a sample of tokens is compared, and the rest must be finite.
std::string check_step(CacheModel& model, const Rows& rows, const Call& call, CacheScales scales, const Reply& reply);

std::string check_read(CacheModel& model, const CacheRead& read, const Outputs& outputs);

}  // namespace attnd::testing
