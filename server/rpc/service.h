// AttentionService on an engine, with health and reflection beside it.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <deque>
#include <functional>
#include <string>

#include "attnd/proto/attention.pb.h"
#include "attnd/server/admission/admission.h"
#include "attnd/server/rpc/call.h"
#include "attnd/server/rpc/standard.h"
#include "attnd/server/rpc/transfers.h"

namespace attnd::server {

// Its methods take and give bytes, where the generated service would take messages. That way a request that does not
// parse gets the contract's refusal, and a reply's tensors are not first copied into a message.
class Service : public grpc::Service {
 public:
  Service(Admission& admission, Calls& calls, Transfers& transfers, const Health& health);

 private:
  void add(std::string path, Calls::Serve serve, Calls::Kind kind = Calls::Kind::kOrdinary);
  void add_unary(const char* method, std::function<grpc::ByteBuffer(Call&, grpc::ByteBuffer& request)> handler);
  // The same, for a handler that takes the parsed request.
  template <typename Request>
  void add_unary(const char* method, grpc::ByteBuffer (Service::*handler)(Arrival&, const Request&));

  grpc::ByteBuffer describe(Arrival& arrival, const v1::DescribeRequest& request);
  grpc::ByteBuffer open(Arrival& arrival, const v1::OpenRequest& request);
  grpc::ByteBuffer close(Arrival& arrival, const v1::CloseRequest& request);
  grpc::ByteBuffer detach(Arrival& arrival, const v1::DetachRequest& request);
  grpc::ByteBuffer recover(Arrival& arrival, const v1::RecoverRequest& request);
  grpc::ByteBuffer fork(Arrival& arrival, const v1::ForkRequest& request);
  grpc::ByteBuffer release(Arrival& arrival, const v1::ReleaseRequest& request);
  grpc::ByteBuffer read_cache(Arrival& arrival, const v1::ReadCacheRequest& request);
  grpc::ByteBuffer list_sequences(Arrival& arrival, const v1::ListSequencesRequest& request);
  grpc::ByteBuffer truncate(Arrival& arrival, const v1::TruncateRequest& request);
  grpc::ByteBuffer keep_paths(Arrival& arrival, const v1::KeepPathsRequest& request);
  grpc::ByteBuffer publish(Arrival& arrival, const v1::PublishRequest& request);
  grpc::ByteBuffer adopt(Arrival& arrival, const v1::AdoptRequest& request);
  grpc::ByteBuffer swap_out(Arrival& arrival, const v1::SwapOutRequest& request);
  grpc::ByteBuffer drop_prefixes(Arrival& arrival, const v1::DropPrefixesRequest& request);
  grpc::ByteBuffer reserve(Arrival& arrival, const v1::ReserveRequest& request);
  grpc::ByteBuffer rename(Arrival& arrival, const v1::RenameRequest& request);
  grpc::ByteBuffer import(Arrival& arrival, const v1::ImportRequest& request);
  grpc::ByteBuffer list_names(Arrival& arrival, const v1::ListNamesRequest& request);
  grpc::ByteBuffer read_metrics(Arrival& arrival, const v1::ReadMetricsRequest& request);

  // Waits for the turn of a call that looks up the keys.
  std::span<const PageKey> admit_keys(Arrival& arrival, const std::string& bytes);

  Admission& admission_;
  Engine& engine_;
  Calls& calls_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them
};

}  // namespace attnd::server
