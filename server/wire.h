// Between the contract's bytes and the engine's arguments and results. It checks only what the wire adds.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <vector>

#include "attnd/proto/attention.pb.h"
#include "attnd/runtime/config.h"
#include "attnd/runtime/step.h"

namespace attnd::server {

// Consumes the bytes. Refuses as malformed ones that do not parse, and unknown fields and enum values at any depth.
void parse(grpc::ByteBuffer& bytes, google::protobuf::Message& request);

template <typename T>
std::span<const T> span_of(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

// The step points into `request` and `rows`, which it fills. Refuses a tensor whose rank is not 3.
Step to_step(const v1::AppendAttendRequest& request, std::vector<Row>& rows);
CacheRead to_cache_read(const v1::ReadCacheRequest& request);

grpc::ByteBuffer serialize(const google::protobuf::Message& reply);
v1::DescribeResponse to_reply(const Description& description);
v1::ListSequencesResponse to_reply(const std::vector<SequenceInfo>& sequences);

// An AppendAttendResponse and a ReadCacheResponse, with each tensor copied once, from the engine's memory to gRPC's.
grpc::ByteBuffer serialize_step_reply(const Outputs& outputs);
grpc::ByteBuffer serialize_read_reply(const Outputs& outputs);
// At least the size of either, from the outputs' shapes alone, and at most 128 bytes more.
uint64_t reply_bytes(const Outputs& outputs);

}  // namespace attnd::server
