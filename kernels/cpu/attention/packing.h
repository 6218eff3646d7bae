// One vector of a packed pool, to and from its bf16 bits.
#pragma once

#include <span>

#include "attnd/kernels/cpu/attention/task.h"

namespace attnd::cpu {

void pack(const Task& task, uint32_t position, uint32_t head, abi::Side side, const uint16_t* bits);
void restore(const Task& task, uint32_t position, uint32_t head, abi::Side side, std::byte* bits);

}  // namespace attnd::cpu
