#include "attnd/tests/engine/harness/setup.h"

#include <bit>
#include <cstdlib>
#include <sstream>

#include "attnd/kernels/abi/pool.h"

namespace attnd::testing {

std::chrono::nanoseconds default_park_after() {
  const char* text = std::getenv("ATTND_TEST_PARK_AFTER");
  return text != nullptr ? std::chrono::milliseconds(std::stoul(text)) : *EngineConfig().park_after;
}

EngineConfig config_of(const Setup& setup) {
  const bool maybe_sanitized = default_park_after().count() == 0;
  const char* pack = std::getenv("ATTND_TEST_PACK");
  const abi::PoolLayout layout = {.head_dim = setup.head_dim,
                                  .page_shift = static_cast<uint32_t>(std::countr_zero(setup.page_size)),
                                  .dtype = setup.dtype};
  return {.backend = on_gpu() ? BackendChoice::kCuda : BackendChoice::kCpu,
          .cache = {.layers = setup.layers,
                    .kv_heads = setup.kv_heads,
                    .head_dim = setup.head_dim,
                    .dtype = setup.dtype,
                    .page_size = setup.page_size,
                    .pages = setup.pages,
                    .scheduler_pages = setup.scheduler_pages,
                    .packed = setup.packed.value_or(pack != nullptr && std::string(pack) == "on" && layout.can_pack())},
          .limits = setup.limits,
          .batch_invariant = setup.batch_invariant,
          .park_after = setup.park_after,
          .look_ahead = setup.look_ahead,
          .cpu_threads = 5,  // the same plans on every machine, and shares that do not end where heads or rows do
          .stall_timeout = maybe_sanitized ? std::chrono::minutes(2) : EngineConfig().stall_timeout,
          .test_hooks = {.first_command = setup.first_command, .poison = true}};
}

std::string to_text(const Setup& setup) {
  std::ostringstream text;
  text << backend_name() << ", " << name_of(setup.dtype) << ", " << setup.kv_heads << " K/V heads of " << setup.head_dim
       << ", " << setup.pages << " pages of " << setup.page_size << ", " << setup.layers << " layers";
  if (setup.scheduler_pages != 0) text << ", " << setup.scheduler_pages << " scheduler pages";
  if (setup.batch_invariant) text << ", batch-invariant";
  if (setup.first_command != 0) text << ", first command " << setup.first_command;
  return text.str();
}

}  // namespace attnd::testing
