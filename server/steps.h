// Submitting a step that came from a client, by whatever way.
#pragma once

#include <cstdint>

#include "attnd/runtime/engine.h"

namespace attnd::server {

struct SubmittedStep {
  Pending pending;
  uint64_t bytes;  // of its request and its reply
};

// Both throw Refused.
void require_fits(const char* what, uint64_t bytes, const Limits& limits);
SubmittedStep submit_step(Engine& engine, const Description& description, Handle handle, const Step& step,
                          uint64_t request_bytes);

}  // namespace attnd::server
