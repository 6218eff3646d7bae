// Many clients of one daemon.
#pragma once

#include <memory>
#include <string>

#include "attnd/bench/kernel/timing.h"

namespace attnd::bench {

// Each row of a step is sent by a client of its own: a name, a connection and a thread, with one step at a time on a
// stream. A client does not wait for the others, so with several steps in flight it is always busy.
std::unique_ptr<Route> many_clients_route(const Workload& workload, const std::string& address, bool echoes);

}  // namespace attnd::bench
