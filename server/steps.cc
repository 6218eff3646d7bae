#include "attnd/server/steps.h"

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/status.h"
#include "attnd/server/wire.h"

namespace attnd::server {

void require_fits(const char* what, uint64_t bytes, const Limits& limits) {
  if (bytes <= limits.message_bytes) return;
  throw Refused(refuse(Reason::kOverLimit, "{} takes {} bytes, but limits.message_bytes allows {}", what, bytes,
                       limits.message_bytes));
}

SubmittedStep submit_step(Engine& engine, const Description& description, Handle handle, const Step& step,
                          uint64_t request_bytes) {
  // The engine limits the tensors alone, so a message that its other fields push over the limit is refused here.
  const uint64_t reply_size = step.q || step.k ? reply_bytes(outputs_of(step)) : 0;
  if (std::max(request_bytes, reply_size) > description.limits.message_bytes) {
    if (const Objection earlier = validate(step, description.cache, description.limits)) throw Refused(*earlier);
    require_fits("the request", request_bytes, description.limits);
    require_fits("the reply", reply_size, description.limits);
  }
  return {accepted(engine.submit(handle, step)), request_bytes + reply_size};
}

}  // namespace attnd::server
