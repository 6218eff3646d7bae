// Steps over gRPC: one alone, and StreamAppendAttend's pipeline.
#pragma once

#include "attnd/server/admission/admission.h"
#include "attnd/server/rpc/call.h"

namespace attnd::server {

// Parses and submits one AppendAttendRequest.
SubmittedStep submit_request(Admission& admission, Call& call, grpc::ByteBuffer& bytes);
// Waits for its reply, which holds the step's memory until gRPC is done with it.
grpc::ByteBuffer reply_to(Admission& admission, SubmittedStep step);

// Submits requests in order while it writes earlier replies, until the client has finished or gone. If one is refused,
// nothing more is read, and the exception leaves here once the replies before it are written.
void serve_steps(Admission& admission, Call& call);

}  // namespace attnd::server
