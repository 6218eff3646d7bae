// What can be checked of an Attention's arguments without reading the device's memory.
#pragma once

#include "attnd/runtime/launch/attention.h"
#include "attnd/runtime/refuse.h"

namespace attnd::ops {

Objection validate(const Config& config);
Objection validate(const Config& config, const Tables& tables);
Objection validate(const Config& config, const Layer& layer);

}  // namespace attnd::ops
