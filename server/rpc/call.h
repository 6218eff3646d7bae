// gRPC calls in progress. To gRPC every method is a stream of bytes both ways, which on the wire is no different. So a
// call can be turned away before its request is received, and it is counted until its reply has left.
#pragma once

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_set>

#include "attnd/server/base/caller.h"
#include "attnd/server/net/access.h"
#include "attnd/server/net/capacity.h"
#include "attnd/server/net/upload_limit.h"
#include "attnd/server/telemetry/metrics.h"

namespace attnd::server {

// One thread at a time may read, and one may write.
class Call final : public Caller {
 public:
  // False once the client has finished or gone.
  bool read(grpc::ByteBuffer& request);
  // Throws Abandoned or Refused if there is none.
  grpc::ByteBuffer read_first();
  // Returns when the client has room for all of it. False if it has gone.
  bool write(const grpc::ByteBuffer& reply);
  // Returns at once. The reply goes with the status.
  void write_last(const grpc::ByteBuffer& reply);

  // In place of OK, for when the handler returns.
  void end_with(grpc::Status status) { status_ = std::move(status); }
  void cancel(grpc::StatusCode code, const char* message);
  const grpc::ServerContext& context() const { return *context_; }
  bool is_gone() override { return context_->IsCancelled(); }
  void on_parsed() override { reader_->free(); }

 private:
  friend class Calls;
  using Clock = std::chrono::steady_clock;

  void start_timing(const grpc::ByteBuffer& reply);

  grpc::ServerContext* context_ = nullptr;
  grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>* stream_ = nullptr;
  std::optional<UploadLimit::Reader> reader_;
  grpc::Status status_;
  std::atomic<Clock::time_point> unread_after_ = Clock::time_point::max();  // for the reply that is being written
};

class Calls {
 public:
  using Serve = std::function<void(Call&)>;

  // A probe needs no token, and is not counted against the capacity's calls. One more than this, or than a third of its
  // spare threads, cancels the oldest.
  static constexpr size_t kMostProbes = 128;
  enum class Kind { kOrdinary, kProbe };

  Calls(Capacity capacity, const Access& access, UploadLimit& uploads, Metrics& metrics);

  // For gRPC to own. If `serve` throws Refused, the call gets the contract's code and trailer. Any other exception
  // gives a status with no trailer: outcome unknown.
  grpc::internal::MethodHandler* make_handler(Kind kind, Serve serve);

  // Cancels the calls whose client has left a reply unread for 2 s, and 1 s more for each 128 MiB of it.
  void cancel_unread();

 private:
  class Handler;

  grpc::Status run(Call& call, Kind kind, const Serve& serve);
  void add(Call& call);
  void add_probe(Call& call);
  void remove(Call& call);
  void cancel_upload(Call& call);

  const Capacity capacity_;
  const Access& access_;
  UploadLimit& uploads_;
  Metrics& metrics_;

  std::mutex mutex_;
  std::unordered_set<Call*> calls_;
  std::list<Call*> probes_;  // oldest first
};

}  // namespace attnd::server
