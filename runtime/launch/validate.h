// What can be checked of an Attention's arguments without reading the device's memory.
#pragma once

#include "attnd/kernels/abi/pool.h"
#include "attnd/runtime/launch/attention.h"
#include "attnd/runtime/refuse.h"

namespace attnd::ops {

// One page of one layer of bf16.
abi::PoolLayout layout_of(const Config& config, bool packed);

Objection validate(const Config& config);
Objection validate_packing(const Config& config);
Objection validate(const Config& config, const Tables& tables);
Objection validate(const Config& config, const Layer& layer);

}  // namespace attnd::ops
