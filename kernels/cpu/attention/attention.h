// The operations that produce attention: over positions, and over the pieces of a row that was cut.
#pragma once

#include "attnd/kernels/cpu/attention/task.h"
#include "attnd/kernels/cpu/attention/tile.h"

namespace attnd::cpu {

// A partial result is its softmax's max and sum, and then its mean.
constexpr size_t partial_floats(uint32_t v_dim) { return 2 + v_dim; }

// `partials` is the scratch of the command's ring slot. The caller sees to the flags.
void attend(const Task& task, float* partials, Workspace& work);
void merge(const Task& task, const float* partials);

// On views: a kZero or kPoison item, and one vector of out with its LSE.
void fill(const Task& task, float* partials);
void fill_output(const Task& task, uint32_t index, float value);

}  // namespace attnd::cpu
