// Between a workload's steps and the contract's messages.
#pragma once

#include "attnd/bench/kernel/workload.h"
#include "attnd/client/client.h"

namespace attnd::bench {

// Only the fields that a workload uses.
client::Step to_wire(const Step& step, bool with_data = true);

// Adds the reply's out, k_rd and v_rd to the ends of `results`.
void append_results(const client::Reply& reply, Qkv<Bytes>& results);

}  // namespace attnd::bench
