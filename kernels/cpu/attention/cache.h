// The operations that move keys and values into, out of and within the pool.
#pragma once

#include "attnd/kernels/cpu/attention/task.h"

namespace attnd::cpu {

// Writes k and v, then reads them back if the step has k_rd.
void append(const Task& task, Range positions, Range heads);
void read(const Task& task, Range positions, Range heads);
void copy_page(const Task& task);
void copy_slots(const Task& task);

}  // namespace attnd::cpu
