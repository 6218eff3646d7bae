// The host's limits on files, threads and address space: living under them, and saying which was reached.
#pragma once

#include <exception>
#include <string>

#include "attnd/kernels/cpu/host.h"

namespace attnd::server {

// A thread's stack, where address space is limited.
constexpr uint64_t kSmallStackBytes = 1 << 20;

// Before any thread starts. Throws std::runtime_error if there is no room to start gRPC, which would abort or hang.
void prepare_for_host_limits();

// What `room` leaves once `needed` is taken. Throws std::runtime_error, which names the limit.
cpu::Room take_from(cpu::Room room, uint64_t needed);

// The error's text, with the name of the limit that it may come from.
std::string cause_of(const std::exception& error);

}  // namespace attnd::server
