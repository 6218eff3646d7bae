// Between the contract's bytes and the engine's arguments and results. It checks only what the wire adds.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "attnd/proto/attention.pb.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/step.h"
#include "attnd/server/admission/prescan.h"

namespace attnd::server {

// What `prescan` gives and refuses. These four also refuse as malformed bytes that do not parse.
Prescanned prescan(grpc::ByteBuffer& bytes, const google::protobuf::Message& request, const Limits& limits);
Prescanned prescan(const std::string& bytes, const google::protobuf::Message& request, const Limits& limits);
// The bytes must have been prescanned, or be few. They are freed.
void parse(grpc::ByteBuffer& bytes, google::protobuf::Message& request);
void parse(std::string& bytes, google::protobuf::Message& request);

// The bytes of a lane that a client has named. Refuses as malformed ones that are misaligned, or not all in `space`.
std::span<std::byte> locate(const char* name, std::span<std::byte> space, uint64_t offset, uint64_t bytes);

template <typename T>
std::span<const T> span_of(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

CallId call_of(const auto& request) { return {Handle{request.handle()}, request.call()}; }

// The step points into the arguments, and it fills `rows`. Refuses a tensor whose rank is not 3.
Step to_step(const v1::AppendAttendRequest& request, std::vector<Row>& rows,
             std::optional<std::span<std::byte>> lane_inputs = std::nullopt);
CacheRead to_cache_read(const v1::ReadCacheRequest& request);
Lineage to_lineage(const v1::Lineage& lineage);
Truncation to_truncation(const v1::TruncateRequest& request);
// These two point into their arguments. The second refuses bytes that are not whole keys.
std::vector<KeptPath> to_paths(const v1::KeepPathsRequest& request);
std::span<const PageKey> to_keys(const std::string& keys);
// At least the size on the wire of a well-formed step, once `outline` has its handle, its number and its tensors' data.
uint64_t request_bytes(const v1::AppendAttendRequest& outline, const Step& step);

// gRPC holds a reply's owner until it has sent or dropped the last of the bytes.
using Owner = std::shared_ptr<void>;

grpc::ByteBuffer serialize(const google::protobuf::Message& reply, const Owner& owner = nullptr);
v1::DescribeResponse to_reply(const Description& description);
v1::ListSequencesResponse to_reply(const std::vector<SequenceInfo>& sequences);
v1::ListNamesResponse to_reply(const std::vector<NameInfo>& names);
v1::RecoverResponse to_reply(const std::vector<Verdict>& verdicts);
v1::Contents to_reply(const Contents& contents);
// A SaveResponse, with a copy of the bytes.
grpc::ByteBuffer serialize_saved_bytes(std::span<const std::byte> bytes);

// An AppendAttendResponse and a ReadCacheResponse, whose tensors stay in the engine's memory.
grpc::ByteBuffer serialize_step_reply(const Outputs& outputs, const Owner& owner);
grpc::ByteBuffer serialize_read_reply(const Outputs& outputs, const Owner& owner);
// The first for a lane, where the tensors are at `to`, within `results`.
void describe_in_lane(const Outputs& outputs, const Destinations& to, std::span<const std::byte> results,
                      v1::AppendAttendResponse& reply);
// At least the size of either on the wire, from the outputs' shapes alone, and at most 128 bytes more.
uint64_t reply_bytes(const Outputs& outputs);

}  // namespace attnd::server
