// StreamAppendAttend's pipeline.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <cstdint>
#include <functional>

#include "attnd/server/steps.h"

namespace attnd::server {

// A stream is not read while it has this much submitted and not yet written.
constexpr size_t kStreamSteps = 64;
constexpr uint64_t kStreamBytes = 64U << 20;

using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;
using Submit = std::function<SubmittedStep(grpc::ByteBuffer& request)>;

// Submits requests in order while it writes earlier replies, until the client has finished or gone. If `submit`
// throws, nothing more is read, and the exception leaves here once the replies before it are written.
void serve_steps(grpc::ServerContext& context, RawStream& stream, const Submit& submit);

}  // namespace attnd::server
