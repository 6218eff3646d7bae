#include "attnd/server/admission/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <optional>
#include <string>

#include "attnd/proto/lane/layout.h"
#include "attnd/runtime/refuse.h"
#include "attnd/runtime/validate.h"
#include "attnd/server/base/status.h"

namespace attnd::server {
namespace {

namespace pb = google::protobuf;

Tensor to_tensor(const char* name, const v1::Tensor& tensor, std::optional<std::span<std::byte>> lane_inputs) {
  if (tensor.shape_size() != 3) {
    throw Refused(malformed("{}.shape has {} dimensions, but must have 3", name, tensor.shape_size()));
  }
  if (tensor.has_in_lane() && !lane_inputs) throw Refused(malformed("{}.in_lane is set, but this is no lane", name));
  return {.dtype = static_cast<DType>(tensor.dtype()),
          .shape = {tensor.shape(0), tensor.shape(1), tensor.shape(2)},
          .data = tensor.has_in_lane() ? locate(name, *lane_inputs, tensor.in_lane().offset(), tensor.in_lane().bytes())
                                       : std::as_bytes(std::span(tensor.data())),
          .memory = tensor.has_in_lane() ? Memory::kMapped : Memory::kHost};
}

Row to_row(const v1::Row& from) {
  Row row{.sequence = from.sequence(), .position = from.position(), .tokens = from.tokens(), .rewind = from.rewind()};
  if (from.has_page_table()) row.page_table = {from.page_table().keep(), span_of(from.page_table().pages())};
  if (from.has_rope_position()) row.rope_position = from.rope_position();
  row.at_end = from.at_end();
  row.parents = span_of(from.parents());
  row.skips = from.skips();
  return row;
}

AttentionOptions to_options(const v1::AttentionOptions& from) {
  AttentionOptions options{.window = from.window(), .softcap = from.softcap(), .sinks = span_of(from.sinks())};
  if (from.has_scale()) options.scale = from.scale();
  if (from.has_rope()) {
    options.rope = {span_of(from.rope().inv_freq()), from.rope().interleaved()};
    if (from.rope().has_magnitude()) options.rope->magnitude = from.rope().magnitude();
  }
  return options;
}

template <typename Request>
std::optional<CacheScales> scales_of(const Request& request) {
  if (!request.has_cache_scales()) return std::nullopt;
  return CacheScales{request.cache_scales().k(), request.cache_scales().v(), request.cache_scales().as_stored()};
}

v1::Lineage to_message(const Lineage& lineage) {
  v1::Lineage message;
  message.set_id(lineage.id);
  message.set_changes(lineage.changes);
  if (lineage.copied_at) message.set_copied_at(*lineage.copied_at);
  return message;
}

v1::LayerGroup to_message(const GroupInfo& group) {
  v1::LayerGroup message;
  message.mutable_layers()->Assign(group.layers.begin(), group.layers.end());
  message.set_kv_heads(group.shape.kv_heads);
  message.set_head_dim(group.shape.head_dim);
  message.set_v_dim(group.shape.v_dim);
  message.set_window(group.shape.window);
  message.set_chunk(group.shape.chunk);
  message.set_latent(group.shape.latent);
  message.set_page_bytes(group.page_bytes);
  message.set_used_pages(group.used_pages);
  message.set_free_pages(group.free_pages);
  return message;
}

// The tag and the length that precede a field of bytes or a nested message.
std::string field_prefix(int number, uint64_t length) {
  constexpr uint32_t kLengthDelimited = 2;
  std::string prefix;
  {
    pb::io::StringOutputStream to(&prefix);
    pb::io::CodedOutputStream out(&to);
    out.WriteTag(number << 3 | kLengthDelimited);
    out.WriteVarint64(length);
  }
  return prefix;
}

void describe(v1::Tensor& header, const Tensor& tensor, int rank) {
  header.set_dtype(static_cast<v1::DType>(tensor.dtype));
  header.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.begin() + rank);
}

void check_parsed(bool parsed, size_t bytes, const pb::Message& request) {
  if (!parsed) throw Refused(malformed("the request's {} bytes do not parse as {}", bytes, request.GetTypeName()));
}

Prescanned prescan_input(pb::io::CodedInputStream&& input, size_t bytes, const pb::Message& request,
                         const Limits& limits) {
  const std::optional<Prescanned> prescanned = prescan(input, *request.GetDescriptor(), limits);
  check_parsed(prescanned.has_value(), bytes, request);
  return *prescanned;
}

grpc::Slice lend(std::span<const std::byte> bytes, Owner owner) {
  const auto give_back = [](void* held) { delete static_cast<Owner*>(held); };
  return {const_cast<std::byte*>(bytes.data()), bytes.size(), give_back, new Owner(std::move(owner))};
}

// A message is its fields one after the other, so a tensor's data can be a slice of its own behind the rest.
void add_tensor(std::vector<grpc::Slice>& slices, const Owner& owner, int number, const std::optional<Tensor>& tensor,
                int rank = 3) {
  if (!tensor) return;
  v1::Tensor header;
  describe(header, *tensor, rank);
  const std::string head = header.SerializeAsString() + field_prefix(v1::Tensor::kDataFieldNumber, tensor->data.size());
  slices.emplace_back(field_prefix(number, head.size() + tensor->data.size()) + head);
  if (!tensor->data.empty()) slices.push_back(lend(tensor->data, owner));
}

}  // namespace

Prescanned prescan(grpc::ByteBuffer& bytes, const pb::Message& request, const Limits& limits) {
  grpc::ProtoBufferReader reader(&bytes);
  check_parsed(reader.status().ok(), bytes.Length(), request);
  return prescan_input(pb::io::CodedInputStream(&reader), bytes.Length(), request, limits);
}

Prescanned prescan(const std::string& bytes, const pb::Message& request, const Limits& limits) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  return prescan_input(pb::io::CodedInputStream(data, static_cast<int>(bytes.size())), bytes.size(), request, limits);
}

void parse(grpc::ByteBuffer& bytes, pb::Message& request) {
  {
    grpc::ProtoBufferReader reader(&bytes);
    check_parsed(request.ParseFromZeroCopyStream(&reader), bytes.Length(), request);
  }
  bytes.Clear();
}

void parse(std::string& bytes, pb::Message& request) {
  const std::string taken = std::move(bytes);
  check_parsed(request.ParseFromString(taken), taken.size(), request);
}

std::span<std::byte> locate(const char* name, std::span<std::byte> space, uint64_t offset, uint64_t bytes) {
  if (offset % lane::kAlignment == 0 && offset <= space.size() && bytes <= space.size() - offset) {
    return space.subspan(offset, bytes);
  }
  throw Refused(malformed("{} has {} bytes at offset {} in the lane, but must be aligned to {} and end by {}", name,
                          bytes, offset, lane::kAlignment, space.size()));
}

Step to_step(const v1::AppendAttendRequest& request, std::vector<Row>& rows,
             std::optional<std::span<std::byte>> lane_inputs) {
  rows.reserve(request.rows_size());
  for (const v1::Row& row : request.rows()) rows.push_back(to_row(row));
  Step step{.layer = request.layer(),
            .rows = rows,
            .options = to_options(request.options()),
            .cache_scales = scales_of(request),
            .output_dtype = static_cast<DType>(request.output_dtype()),
            .skip_read_back = request.skip_read_back(),
            .return_lse = request.return_lse()};
  if (request.has_q()) step.q = to_tensor("q", request.q(), lane_inputs);
  if (request.has_k()) step.k = to_tensor("k", request.k(), lane_inputs);
  if (request.has_v()) step.v = to_tensor("v", request.v(), lane_inputs);
  return step;
}

CacheRead to_cache_read(const v1::ReadCacheRequest& request) {
  return {.sequence = request.sequence(),
          .layer = request.layer(),
          .position = request.position(),
          .tokens = request.tokens(),
          .cache_scales = scales_of(request),
          .output_dtype = static_cast<DType>(request.output_dtype()),
          .to_end = request.to_end()};
}

Lineage to_lineage(const v1::Lineage& lineage) {
  return {lineage.id(), lineage.changes(), lineage.has_copied_at() ? std::optional(lineage.copied_at()) : std::nullopt};
}

Truncation to_truncation(const v1::TruncateRequest& request) {
  return {request.layer(), span_of(request.sequences()), span_of(request.lengths())};
}

std::vector<KeptPath> to_paths(const v1::KeepPathsRequest& request) {
  std::vector<KeptPath> paths;
  paths.reserve(request.paths_size());
  for (const v1::KeptPath& path : request.paths())
    paths.push_back({path.sequence(), path.position(), span_of(path.tokens())});
  return paths;
}

std::span<const PageKey> to_keys(const std::string& keys) {
  if (keys.size() % sizeof(PageKey) != 0)
    throw Refused(malformed("keys has {} bytes, but must have {} for each page", keys.size(), sizeof(PageKey)));
  return {reinterpret_cast<const PageKey*>(keys.data()), keys.size() / sizeof(PageKey)};
}

uint64_t request_bytes(const v1::AppendAttendRequest& outline, const Step& step) {
  constexpr uint64_t kHandleAndLengths = 64;
  const uint64_t sent = outline.q().data().size() + outline.k().data().size() + outline.v().data().size();
  return outline.ByteSizeLong() - sent + kHandleAndLengths + bytes_of(step.q) + bytes_of(step.k) + bytes_of(step.v);
}

grpc::ByteBuffer serialize(const pb::Message& reply, const Owner& owner) {
  const auto held = std::make_shared<std::pair<Owner, std::string>>(owner, reply.SerializeAsString());
  const grpc::Slice slice = lend(std::as_bytes(std::span(held->second)), held);
  return {&slice, 1};
}

v1::DescribeResponse to_reply(const Description& description) {
  v1::DescribeResponse reply;
  reply.set_version(description.version);
  reply.set_backend(description.backend);
  reply.set_device(description.device);
  reply.set_batch_invariant(description.batch_invariant);
  reply.set_packed(description.cache.packed);
  reply.set_cache_bytes(description.cache.bytes);
  reply.set_host_cache_bytes(description.cache.host_bytes);
  for (const GroupInfo& group : description.groups) *reply.add_groups() = to_message(group);

  v1::Cache& cache = *reply.mutable_cache();
  cache.set_layers(description.cache.layers);
  cache.set_kv_heads(description.cache.kv_heads);
  cache.set_head_dim(description.cache.head_dim);
  cache.set_dtype(static_cast<v1::DType>(description.cache.dtype));
  cache.set_page_size(description.cache.page_size);
  cache.set_pages(description.cache.pages);
  cache.set_scheduler_pages(description.cache.scheduler_pages);
  cache.set_free_pages(description.free_pages);

  v1::Limits& limits = *reply.mutable_limits();
  limits.set_rows(description.limits.rows);
  limits.set_tokens(description.limits.tokens);
  limits.set_q_heads(description.limits.q_heads);
  limits.set_context(description.limits.context);
  limits.set_sequences(description.limits.sequences);
  limits.set_message_bytes(description.limits.message_bytes);
  limits.set_table_entries(description.limits.table_entries);
  return reply;
}

v1::ListSequencesResponse to_reply(const std::vector<SequenceInfo>& sequences) {
  v1::ListSequencesResponse reply;
  for (const SequenceInfo& info : sequences) {
    v1::Sequence& sequence = *reply.add_sequences();
    sequence.set_id(info.id);
    sequence.mutable_lengths()->Assign(info.lengths.begin(), info.lengths.end());
    sequence.set_pages(info.pages);
    sequence.mutable_firsts()->Assign(info.firsts.begin(), info.firsts.end());
    sequence.set_swapped(info.swapped);
    sequence.set_idle_milliseconds(info.idle.count());
    *sequence.mutable_lineage() = to_message(info.lineage);
    for (const CacheScales& scales : info.scales) {
      v1::CacheScales& layer = *sequence.add_scales();
      layer.set_k(scales.k);
      layer.set_v(scales.v);
    }
  }
  return reply;
}

v1::ListNamesResponse to_reply(const std::vector<NameInfo>& names) {
  v1::ListNamesResponse reply;
  for (const NameInfo& info : names) {
    v1::Name& name = *reply.add_names();
    name.set_name(info.name);
    name.set_lease_seconds(std::chrono::ceil<std::chrono::seconds>(info.lease).count());
    name.set_sequences(info.sequences);
    name.set_scheduler_sequences(info.scheduler_sequences);
    name.set_pages(info.pages);
    name.set_tag(info.tag);
    name.set_detached(info.detached);
    name.set_idle_milliseconds(info.idle.count());
    *name.mutable_lineage() = to_message(info.lineage);
  }
  return reply;
}

v1::RecoverResponse to_reply(const std::vector<Verdict>& verdicts) {
  v1::RecoverResponse reply;
  for (const auto& [call, accepted] : verdicts) accepted ? reply.add_accepted(call) : reply.add_refused(call);
  return reply;
}

v1::Contents to_reply(const Contents& contents) {
  v1::Contents reply;
  reply.set_names(contents.names);
  reply.set_sequences(contents.sequences);
  reply.set_published_pages(contents.published_pages);
  reply.set_bytes(contents.bytes);
  return reply;
}

grpc::ByteBuffer serialize_saved_bytes(std::span<const std::byte> bytes) {
  const std::array slices = {grpc::Slice(field_prefix(v1::SaveResponse::kDataFieldNumber, bytes.size())),
                             grpc::Slice(bytes.data(), bytes.size())};
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer serialize_step_reply(const Outputs& outputs, const Owner& owner) {
  using Reply = v1::AppendAttendResponse;
  std::vector<grpc::Slice> slices;
  add_tensor(slices, owner, Reply::kOutFieldNumber, outputs.out);
  add_tensor(slices, owner, Reply::kKRdFieldNumber, outputs.k_rd);
  add_tensor(slices, owner, Reply::kVRdFieldNumber, outputs.v_rd);
  add_tensor(slices, owner, Reply::kLseFieldNumber, outputs.lse, 2);
  Reply rest;
  rest.set_free_pages(outputs.free_pages);
  slices.emplace_back(rest.SerializeAsString());
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer serialize_read_reply(const Outputs& outputs, const Owner& owner) {
  std::vector<grpc::Slice> slices;
  add_tensor(slices, owner, v1::ReadCacheResponse::kKFieldNumber, outputs.k_rd);
  add_tensor(slices, owner, v1::ReadCacheResponse::kVFieldNumber, outputs.v_rd);
  return {slices.data(), slices.size()};
}

void describe_in_lane(const Outputs& outputs, const Destinations& to, std::span<const std::byte> results,
                      v1::AppendAttendResponse& reply) {
  const auto write = [&](v1::Tensor& header, const Tensor& tensor, std::span<const std::byte> data, int rank = 3) {
    describe(header, tensor, rank);
    header.mutable_in_lane()->set_offset(data.data() - results.data());
    header.mutable_in_lane()->set_bytes(data.size());
  };
  if (outputs.out) write(*reply.mutable_out(), *outputs.out, to.out);
  if (outputs.k_rd) write(*reply.mutable_k_rd(), *outputs.k_rd, to.k_rd);
  if (outputs.v_rd) write(*reply.mutable_v_rd(), *outputs.v_rd, to.v_rd);
  if (outputs.lse) write(*reply.mutable_lse(), *outputs.lse, to.lse, 2);
}

uint64_t reply_bytes(const Outputs& outputs) {
  constexpr uint64_t kFraming = 128;  // four tensors' tags, lengths, dtypes and shapes, and free_pages
  return kFraming + bytes_of(outputs.out) + bytes_of(outputs.k_rd) + bytes_of(outputs.v_rd) + bytes_of(outputs.lse);
}

}  // namespace attnd::server
