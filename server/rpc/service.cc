#include "attnd/server/rpc/service.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <utility>

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/base/quote.h"
#include "attnd/server/base/status.h"
#include "attnd/server/rpc/step_stream.h"

namespace attnd::server {
namespace {

using grpc::ByteBuffer;

std::string path_of(const char* method) { return std::string("/attnd.v1.AttentionService/") + method; }

}  // namespace

Service::Service(Admission& admission, Calls& calls, Transfers& transfers, const Health& health)
    : admission_(admission), engine_(admission.engine()), calls_(calls) {
  add_unary("Describe", &Service::describe);
  add_unary("Open", &Service::open);
  add_unary("Close", &Service::close);
  add_unary("Detach", &Service::detach);
  add_unary("Recover", &Service::recover);
  add_unary("AppendAttend", [this](Call& call, ByteBuffer& request) {
    return reply_to(admission_, submit_request(admission_, call, request));
  });
  add(path_of("StreamAppendAttend"), [this](Call& call) { serve_steps(admission_, call); });
  add_unary("Fork", &Service::fork);
  add_unary("Release", &Service::release);
  add_unary("ReadCache", &Service::read_cache);
  add_unary("ListSequences", &Service::list_sequences);
  add_unary("Truncate", &Service::truncate);
  add_unary("KeepPaths", &Service::keep_paths);
  add_unary("Publish", &Service::publish);
  add_unary("Adopt", &Service::adopt);
  add_unary("SwapOut", &Service::swap_out);
  add_unary("Reserve", &Service::reserve);
  add_unary("Rename", &Service::rename);
  add_unary("Import", &Service::import);
  add_unary("ListNames", &Service::list_names);
  add_unary("ReadMetrics", &Service::read_metrics);
  add_unary("DropPrefixes", &Service::drop_prefixes);
  add(path_of("Save"), std::bind_front(&Transfers::save, &transfers));
  add(path_of("Restore"), std::bind_front(&Transfers::restore, &transfers));

  add("/grpc.health.v1.Health/Check", std::bind_front(&Health::check, &health), Calls::Kind::kProbe);
  add("/grpc.health.v1.Health/Watch", std::bind_front(&Health::watch, &health), Calls::Kind::kProbe);
  add("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", serve_reflection);
  add("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", serve_reflection);
}

void Service::add(std::string path, Calls::Serve serve, Calls::Kind kind) {
  AddMethod(new grpc::internal::RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                                 grpc::internal::RpcMethod::BIDI_STREAMING,
                                                 calls_.make_handler(kind, std::move(serve))));
}

void Service::add_unary(const char* method, std::function<ByteBuffer(Call&, ByteBuffer&)> handler) {
  add(path_of(method), [handler = std::move(handler)](Call& call) {
    ByteBuffer request = call.read_first();
    call.write_last(handler(call, request));
  });
}

template <typename Request>
void Service::add_unary(const char* method, ByteBuffer (Service::*handler)(Arrival&, const Request&)) {
  add_unary(method, [this, handler](Call& call, ByteBuffer& bytes) {
    Arrival arrival(call, bytes.Length());
    Request request;
    admission_.parse(arrival, bytes, request);
    admission_.require_fits("the request", arrival.bytes);
    return (this->*handler)(arrival, request);
  });
}

ByteBuffer Service::describe(Arrival& /*arrival*/, const v1::DescribeRequest& /*request*/) {
  v1::DescribeResponse reply = to_reply(engine_.describe());
  reply.set_instance(admission_.instance());
  return serialize(reply);
}

ByteBuffer Service::open(Arrival& /*arrival*/, const v1::OpenRequest& request) {
  const std::chrono::seconds lease(request.lease_seconds());
  const Opened opened = accepted(engine_.open(request.name(), lease, request.for_move()));
  if (opened.fenced) {
    spdlog::info("the name {} was reopened, which fences its earlier client", quote(request.name()));
  } else {
    spdlog::debug("{} the name {}", opened.resumed ? "reopened" : "opened", quote(request.name()));
  }
  v1::OpenResponse reply;
  reply.set_handle(static_cast<uint64_t>(opened.handle));
  reply.set_resumed(opened.resumed);
  return serialize(reply);
}

ByteBuffer Service::close(Arrival& /*arrival*/, const v1::CloseRequest& request) {
  accepted(engine_.close(Handle{request.handle()}));
  return serialize(v1::CloseResponse());
}

ByteBuffer Service::detach(Arrival& /*arrival*/, const v1::DetachRequest& request) {
  accepted(engine_.detach(Handle{request.handle()}, std::chrono::seconds(request.lease_seconds())));
  return serialize(v1::DetachResponse());
}

ByteBuffer Service::recover(Arrival& /*arrival*/, const v1::RecoverRequest& request) {
  return serialize(to_reply(accepted(engine_.recover(call_of(request)))));
}

ByteBuffer Service::fork(Arrival& arrival, const v1::ForkRequest& request) {
  const auto length = request.has_length() ? std::optional(request.length()) : std::nullopt;
  const SequenceId source = request.source();
  const auto fork = [&] { accepted(engine_.fork(call_of(request), source, span_of(request.targets()), length)); };
  if (admission_.description().cache.host_bytes == 0) {
    admission_.take_turn(arrival, {&source, 1}, request.targets_size(), fork);
  } else {
    admission_.await_turn(arrival, admission_.lengths_of(arrival, {&source, 1}), request.targets_size());
    fork();
  }
  return serialize(v1::ForkResponse());
}

ByteBuffer Service::release(Arrival& arrival, const v1::ReleaseRequest& request) {
  const std::span<const SequenceId> sequences = span_of(request.sequences());
  v1::ReleaseResponse reply;
  admission_.take_turn(arrival, sequences, 1,
                       [&] { reply.set_free_pages(accepted(engine_.release(call_of(request), sequences))); });
  return serialize(reply);
}

ByteBuffer Service::read_cache(Arrival& arrival, const v1::ReadCacheRequest& request) {
  const auto read = std::make_shared<SubmittedStep>(admission_.submit(arrival, to_cache_read(request)));
  return serialize_read_reply(read->pending.wait(), read);
}

// The list is made three times over: by the engine, as a message, and as bytes. It may have every name's sequences.
ByteBuffer Service::list_sequences(Arrival& arrival, const v1::ListSequencesRequest& request) {
  if (request.handle() != 0 && !request.name().empty()) throw Refused(malformed("name is set, but so is handle"));
  const CacheConfig& cache = admission_.description().cache;
  const uint64_t bytes_each = 3 * (200 + cache.layers * uint64_t{cache.dtype == DType::kFP8 ? 36U : 8U});
  const std::span<const SequenceId> only = span_of(request.sequences());
  const uint64_t count = std::min(engine_.statistics().sequences, only.empty() ? UINT64_MAX : only.size());
  const auto share = std::make_shared<MemoryBudget::Share>(admission_.make_room(arrival, count * bytes_each));
  ByteBuffer reply =
      serialize(to_reply(request.name().empty() ? accepted(engine_.list_sequences(Handle{request.handle()}, only))
                                                : engine_.list_sequences(request.name(), only)),
                share);
  admission_.require_fits("the reply", reply.Length());
  return reply;
}

ByteBuffer Service::truncate(Arrival& /*arrival*/, const v1::TruncateRequest& request) {
  v1::TruncateResponse reply;
  reply.set_free_pages(accepted(engine_.truncate(call_of(request), to_truncation(request))));
  return serialize(reply);
}

ByteBuffer Service::keep_paths(Arrival& arrival, const v1::KeepPathsRequest& request) {
  const std::vector<KeptPath> paths = to_paths(request);
  std::vector<uint32_t> tokens(paths.size());
  std::ranges::transform(paths, tokens.begin(), [](const KeptPath& path) { return path.tokens.size(); });
  admission_.await_turn(arrival, tokens);
  v1::KeepPathsResponse reply;
  reply.set_free_pages(accepted(engine_.keep_paths(call_of(request), paths)));
  return serialize(reply);
}

std::span<const PageKey> Service::admit_keys(Arrival& arrival, const std::string& bytes) {
  const std::span<const PageKey> keys = to_keys(bytes);
  const Description& engine = admission_.description();
  const uint32_t tokens = std::min<uint64_t>(keys.size() * engine.cache.page_size, engine.limits.context);
  admission_.await_turn(arrival, {&tokens, 1});
  return keys;
}

ByteBuffer Service::publish(Arrival& arrival, const v1::PublishRequest& request) {
  const std::span<const PageKey> keys = admit_keys(arrival, request.keys());
  v1::PublishResponse reply;
  reply.set_tokens(accepted(engine_.publish(call_of(request), request.sequence(), keys)));
  return serialize(reply);
}

ByteBuffer Service::adopt(Arrival& arrival, const v1::AdoptRequest& request) {
  const std::span<const PageKey> keys = admit_keys(arrival, request.keys());
  v1::AdoptResponse reply;
  reply.set_tokens(accepted(engine_.adopt(call_of(request), request.sequence(), keys)));
  return serialize(reply);
}

ByteBuffer Service::swap_out(Arrival& arrival, const v1::SwapOutRequest& request) {
  const std::span<const SequenceId> sequences = span_of(request.sequences());
  admission_.await_turn(arrival, admission_.lengths_of(arrival, sequences));
  v1::SwapOutResponse reply;
  reply.set_free_pages(accepted(engine_.swap_out(call_of(request), sequences)));
  return serialize(reply);
}

ByteBuffer Service::drop_prefixes(Arrival& /*arrival*/, const v1::DropPrefixesRequest& /*request*/) {
  admission_.require_serving();
  v1::DropPrefixesResponse reply;
  reply.set_pages(engine_.drop_prefixes());
  spdlog::info("dropped the prefix cache for a client: {} pages", reply.pages());
  return serialize(reply);
}

ByteBuffer Service::reserve(Arrival& /*arrival*/, const v1::ReserveRequest& request) {
  std::vector<Row> rows;
  std::optional<Step> step;
  if (request.has_step()) {
    step = to_step(request.step(), rows);
    const Description& engine = admission_.description();
    if (const Objection objection = validate_outline(*step, engine.cache, engine.limits)) throw Refused(*objection);
    admission_.require_fits("the request", request_bytes(request.step(), *step));
    admission_.require_fits("the reply", reply_bytes(outputs_of(*step, engine.cache)));
  }
  accepted(engine_.reserve(call_of(request), step));
  return serialize(v1::ReserveResponse());
}

ByteBuffer Service::rename(Arrival& /*arrival*/, const v1::RenameRequest& request) {
  const std::chrono::seconds lease(request.lease_seconds());
  const auto lineage = request.has_lineage() ? std::optional(to_lineage(request.lineage())) : std::nullopt;
  accepted(engine_.rename(call_of(request), request.name(), lease, request.tag(), lineage));
  return serialize(v1::RenameResponse());
}

ByteBuffer Service::import(Arrival& /*arrival*/, const v1::ImportRequest& request) {
  const Handle from{request.source_handle()};
  accepted(engine_.import(call_of(request), from, request.sequence(), to_lineage(request.lineage())));
  return serialize(v1::ImportResponse());
}

ByteBuffer Service::list_names(Arrival& arrival, const v1::ListNamesRequest& /*request*/) {
  constexpr uint64_t kBytesEach = 1024;
  const auto share =
      std::make_shared<MemoryBudget::Share>(admission_.make_room(arrival, engine_.statistics().names * kBytesEach));
  ByteBuffer reply = serialize(to_reply(engine_.list_names()), share);
  admission_.require_fits("the reply", reply.Length());
  return reply;
}

ByteBuffer Service::read_metrics(Arrival& /*arrival*/, const v1::ReadMetricsRequest& /*request*/) {
  v1::ReadMetricsResponse reply;
  for (const auto& [name, value] : admission_.metrics().values()) (*reply.mutable_values())[name] = value;
  return serialize(reply);
}

}  // namespace attnd::server
