#include "attnd/server/rpc/standard.h"

#include <google/protobuf/descriptor.pb.h>

#include <thread>

#include "attnd/runtime/refuse.h"
#include "attnd/server/admission/wire.h"
#include "attnd/server/rpc/standard.pb.h"

namespace attnd::server {
namespace {

namespace pb = google::protobuf;
using standard::HealthReply;
using standard::ReflectionReply;
using standard::ReflectionRequest;

constexpr size_t kMostRequestBytes = 4096;
constexpr std::chrono::milliseconds kHealthInterval(100);

const pb::FileDescriptor& contract() { return *v1::OpenRequest::descriptor()->file(); }

bool read(Call& call, pb::Message& request) {
  grpc::ByteBuffer bytes;
  if (!call.read(bytes)) return false;
  if (bytes.Length() > kMostRequestBytes) {
    throw Refused(refuse(Reason::kOverLimit, "the request takes {} bytes, but this method allows {}", bytes.Length(),
                         kMostRequestBytes));
  }
  parse(bytes, request);
  return true;
}

grpc::ByteBuffer health_reply(HealthReply::Status status) {
  HealthReply reply;
  reply.set_status(status);
  return serialize(reply);
}

ReflectionReply answer(const ReflectionRequest& request) {
  ReflectionReply reply;
  reply.set_host(request.host());
  *reply.mutable_request() = request;
  if (request.question_case() == ReflectionRequest::kListServices) {
    reply.mutable_services()->add_services()->set_name(contract().service(0)->full_name());
  } else if (request.file_by_name() == contract().name() ||
             contract().pool()->FindFileContainingSymbol(request.file_by_symbol()) == &contract()) {
    pb::FileDescriptorProto file;
    contract().CopyTo(&file);
    reply.mutable_files()->add_descriptors(file.SerializeAsString());
  } else {
    reply.mutable_error()->set_code(grpc::NOT_FOUND);
    reply.mutable_error()->set_message("that is not in attention.proto");
  }
  return reply;
}

}  // namespace

// gRPC receives a request whole, whatever its size. So that of a caller without the token is not read.
bool Health::asks_of_daemon(Call& call) const {
  standard::HealthRequest request;
  if (!access_.check(call.context())) read(call, request);
  return request.service().empty() || request.service() == contract().service(0)->full_name();
}

void Health::check(Call& call) const {
  if (!asks_of_daemon(call)) return call.end_with({grpc::NOT_FOUND, "this daemon has no such service"});
  call.write_last(health_reply(is_serving_ ? HealthReply::SERVING : HealthReply::NOT_SERVING));
}

void Health::watch(Call& call) const {
  const bool is_known = asks_of_daemon(call);
  if (is_serving_) call.write(health_reply(is_known ? HealthReply::SERVING : HealthReply::SERVICE_UNKNOWN));
  while (is_serving_ && !call.is_gone()) std::this_thread::sleep_for(kHealthInterval);
  call.write_last(health_reply(HealthReply::NOT_SERVING));
}

void serve_reflection(Call& call) {
  for (ReflectionRequest request; read(call, request) && call.write(serialize(answer(request)));) continue;
}

}  // namespace attnd::server
