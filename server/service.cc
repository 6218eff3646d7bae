#include "attnd/server/service.h"

#include <grpcpp/support/method_handler.h>

#include <chrono>
#include <utility>
#include <vector>

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/status.h"
#include "attnd/server/wire.h"

namespace attnd::server {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

Service::Service(Engine& engine) : engine_(engine), description_(engine.describe()) {
  add_unary("Describe", &Service::describe);
  add_unary("Open", &Service::open);
  add_unary("Close", &Service::close);
  add_unary("AppendAttend", [this](ByteBuffer& request) {
    SubmittedStep step = submit(request);
    return serialize_step_reply(step.pending.wait());
  });
  add_stream("StreamAppendAttend");
  add_unary("Fork", &Service::fork);
  add_unary("Release", &Service::release);
  add_unary("ReadCache", &Service::read_cache);
  add_unary("ListSequences", &Service::list_sequences);
}

void Service::add_stream(const char* method) {
  const auto serve = [this](Service*, grpc::ServerContext* context, RawStream* stream) {
    return run_call(*context, [&] { serve_steps(*context, *stream, std::bind_front(&Service::submit, this)); });
  };
  using Adapter = grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>;
  AddMethod(new RpcServiceMethod(path_of(method), RpcMethod::BIDI_STREAMING, new Adapter(serve, this)));
}

void Service::add_unary(const char* method, Handler handler) {
  const auto serve = [handler = std::move(handler)](Service*, grpc::ServerContext* context, const ByteBuffer* request,
                                                    ByteBuffer* reply) {
    return run_call(*context, [&] {
      ByteBuffer bytes = *request;  // shares the slices
      handler(bytes).Swap(reply);
    });
  };
  using Adapter = grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>;
  AddMethod(new RpcServiceMethod(path_of(method), RpcMethod::NORMAL_RPC, new Adapter(serve, this)));
}

template <typename Request>
void Service::add_unary(const char* method, ByteBuffer (Service::*handler)(const Request&)) {
  add_unary(method, [this, handler](ByteBuffer& bytes) {
    const uint64_t size = bytes.Length();
    Request request;
    parse(bytes, request, description_.limits);
    require_fits("the request", size, description_.limits);
    return (this->*handler)(request);
  });
}

const char* Service::path_of(const char* method) {
  return paths_.emplace_back(fmt::format("/{}/{}", kServiceName, method)).c_str();
}

SubmittedStep Service::submit(ByteBuffer& bytes) {
  const uint64_t request_size = bytes.Length();
  v1::AppendAttendRequest request;
  parse(bytes, request, description_.limits);
  std::vector<Row> rows;
  return submit_step(engine_, description_, Handle{request.handle()}, to_step(request, rows), request_size);
}

ByteBuffer Service::describe(const v1::DescribeRequest& /*request*/) { return serialize(to_reply(engine_.describe())); }

ByteBuffer Service::open(const v1::OpenRequest& request) {
  const Opened opened = accepted(engine_.open(request.name(), std::chrono::seconds(request.lease_seconds())));
  v1::OpenResponse reply;
  reply.set_handle(static_cast<uint64_t>(opened.handle));
  reply.set_resumed(opened.resumed);
  return serialize(reply);
}

ByteBuffer Service::close(const v1::CloseRequest& request) {
  accepted(engine_.close(Handle{request.handle()}));
  return serialize(v1::CloseResponse());
}

ByteBuffer Service::fork(const v1::ForkRequest& request) {
  const auto length = request.has_length() ? std::optional(request.length()) : std::nullopt;
  accepted(engine_.fork(Handle{request.handle()}, request.source(), span_of(request.targets()), length));
  return serialize(v1::ForkResponse());
}

ByteBuffer Service::release(const v1::ReleaseRequest& request) {
  v1::ReleaseResponse reply;
  reply.set_free_pages(accepted(engine_.release(Handle{request.handle()}, span_of(request.sequences()))));
  return serialize(reply);
}

ByteBuffer Service::read_cache(const v1::ReadCacheRequest& request) {
  const CacheRead read = to_cache_read(request);
  if (const Objection earlier = validate(read, description_.cache, description_.limits)) throw Refused(*earlier);
  require_fits("the reply", reply_bytes(outputs_of(read, description_.cache)), description_.limits);
  Pending pending = accepted(engine_.read_cache(Handle{request.handle()}, read));
  return serialize_read_reply(pending.wait());
}

ByteBuffer Service::list_sequences(const v1::ListSequencesRequest& request) {
  ByteBuffer reply = serialize(to_reply(accepted(engine_.list_sequences(Handle{request.handle()}))));
  require_fits("the reply", reply.Length(), description_.limits);
  return reply;
}

}  // namespace attnd::server
